// The last step of a mixture of experts: each token's weighted sum of its experts' results, in fp32 and in their order.
#pragma once

#include <codegen/any_type.cuh>
#include <codegen/dependency.cuh>

namespace codegen::combine {

constexpr int kThreads = 256;

struct Matrix {
  void* data;
  AnyType type;
  int64_t row_stride, column_stride;

  __device__ int64_t at(int row, int column) const { return row * row_stride + column * column_stride; }
};

// `results` has `picks` rows for each token, which are contiguous and padded to whole runs. `weights` may be absent.
// Correct for any number of blocks.
__device__ __forceinline__ void run(const Matrix& results, const Matrix& weights, const Matrix& out, int out_aligned,
                                    int tokens, int picks, int columns) {
  wait_for_inputs();
  release_next_kernel();
  const unsigned runs = (columns + kRun - 1) / kRun;
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < tokens * runs; item += gridDim.x * kThreads) {
    const int token = item / runs, column = item % runs * kRun;
    Run sum{};
#pragma unroll 4
    for (int pick = 0; pick < picks; ++pick) {
      const float weight = weights.data ? weights.type.read(weights.data, weights.at(token, pick)) : 1.0f;
      const Run terms = results.type.read_run(results.data, results.at(token * picks + pick, column));
      for (int i = 0; i < kRun; ++i) sum.values[i] = fmaf(weight, terms.values[i], sum.values[i]);
    }
    if (out_aligned) {
      out.type.write_run(out.data, out.at(token, column), sum);
      continue;
    }
    for (int i = 0; i < kRun; ++i) {
      if (column + i < columns) out.type.write(out.data, out.at(token, column + i), sum.values[i]);
    }
  }
}

}  // namespace codegen::combine
