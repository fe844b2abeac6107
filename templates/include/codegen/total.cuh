// Ends the reductions into [n] and [()]: reduces the rows of partial results that a product has left, in a fixed order.
#pragma once

#include <codegen/any_type.cuh>
#include <codegen/dependency.cuh>
#include <codegen/reducers.cuh>

namespace codegen::total {

constexpr int kThreads = 1024;

// [reduction][batch][row][column], in fp32.
struct Partials {
  const float* data;
  int64_t row_stride, batch_stride, reduction_stride;
  int reductions, batches, rows, columns;
  int pieces, piece_rows;  // each piece of the rows has its own result
  int across;              // the columns that a block takes, which is a power of two up to 32
};

struct Target {
  enum { kSum, kMax, kMin, kLogsumexp };

  void* data;
  AnyType type;
  int reducer;
  int64_t column_stride, piece_stride, batch_stride;
};

// Of `rows` elements, for each column of the block. Its first `across` threads get the results.
template <class Reducer>
__device__ float reduce(const float* column, int rows, int64_t stride, int across) {
  constexpr int kLoads = 12;  // in flight
  const int down = kThreads / across, lane = threadIdx.x % 32;
  typename Reducer::Running running;
#pragma unroll 1
  for (int first = threadIdx.x / across; first < rows; first += kLoads * down) {
    float terms[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      terms[i] = first + i * down < rows ? column[(first + i * down) * stride] : Reducer::identity();
    }
    running.add(terms);
  }

  const auto down_warp = [&](float value) {
    for (int bit = 16; bit >= across; bit /= 2) value = Reducer::combine(value, __shfl_xor_sync(~0u, value, bit));
    return value;
  };
  __shared__ float by_warp[kThreads];
  const float own = down_warp(running.result());
  __syncthreads();  // the last results have been read
  if (lane < across) by_warp[threadIdx.x / 32 * across + lane] = own;
  __syncthreads();
  if (threadIdx.x >= 32) return 0.0f;
  running = {};
  for (int i = 0; i < across; ++i) running.add({by_warp[32 * i + lane]});
  return down_warp(running.result());
}

// Correct for any number of blocks.
template <int Targets>
__device__ void run(const Partials& in, const Target (&targets)[Targets]) {
  wait_for_inputs();
  release_next_kernel();
  const unsigned runs = (in.columns - 1) / in.across + 1;
  for (unsigned item = blockIdx.x; item < runs * in.pieces * in.batches * in.reductions; item += gridDim.x) {
    const int column = item % runs * in.across + threadIdx.x % in.across, piece = item / runs % in.pieces;
    const int batch = item / runs / in.pieces % in.batches, reduction = item / runs / in.pieces / in.batches;
    Target target = targets[0];
#pragma unroll
    for (int i = 1; i < Targets; ++i) target = reduction == i ? targets[i] : target;

    const int first = piece * in.piece_rows, rows = column < in.columns ? ::min(in.piece_rows, in.rows - first) : 0;
    const float* data =
        in.data + reduction * in.reduction_stride + batch * in.batch_stride + first * in.row_stride + column;
    const auto by = [&](auto reducer) { return reduce<decltype(reducer)>(data, rows, in.row_stride, in.across); };
    const float result = target.reducer == Target::kSum   ? by(reducers::Sum{})
                         : target.reducer == Target::kMax ? by(reducers::Max{})
                         : target.reducer == Target::kMin ? by(reducers::Min{})
                                                          : by(reducers::Logsumexp{});
    if (threadIdx.x < in.across && column < in.columns) {
      const int64_t at = batch * target.batch_stride + piece * target.piece_stride + column * target.column_stride;
      target.type.write(target.data, at, result);
    }
  }
}

}  // namespace codegen::total
