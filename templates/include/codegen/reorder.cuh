// Copies 16-bit activations with their columns in the order that a quantized weight keeps its rows in. A checkpoint
// with activation order scatters each group along K, and its rows were sorted by group when it was packed.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/row_owners.cuh>

namespace codegen::reorder {

constexpr int kThreads = 256;

__device__ __forceinline__ void run(const RoutedRows& source, const Owners& owners, const int* orders, int depth,
                                    unsigned short* target, int64_t target_stride) {
  wait_for_inputs();
  release_next_kernel();
  owners.for_each_row([&](int row, int owner) {
    const auto* start = reinterpret_cast<const unsigned short*>(source.start(row));
    const int* order = orders + int64_t(owner) * depth;
#pragma unroll 4
    for (int k = threadIdx.x; k < depth; k += kThreads) target[row * target_stride + k] = start[order[k]];
  });
}

}  // namespace codegen::reorder
