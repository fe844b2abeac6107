// Which query and head each row of a tile holds, and which rows a thread has.
#pragma once

#include <codegen/strip.cuh>
//
#include <cutlass/numeric_conversion.h>

namespace codegen::attention {

template <class Element>
__device__ uint32_t narrow_pair(float x, float y) {
  const auto pair = cutlass::NumericArrayConverter<Element, float, 2>{}({x, y});
  return reinterpret_cast<const uint32_t&>(pair);
}

struct Row {
  int query, head;  // counted from the tile's first
};

struct Packing {
  int pack;
  int reciprocal;  // 2^16 / pack, rounded up, which divides exactly while both numbers are at most 256

  __device__ Row operator()(int row) const {
    const int query = row * reciprocal >> 16;
    return {query, row - query * pack};
  }
};

// A warp has MmaM slices of 16 rows, and each of its threads two rows of every slice.
template <int MmaM, int MmaStride>
struct WarpRows {
  static constexpr int kMmaM = MmaM, kMmaStride = MmaStride, kPerThread = 2 * MmaM;
  int first;

  __device__ int of_thread(int r) const { return first + r / 2 * MmaStride + r % 2 * 8 + fragment_row(); }
};

// A thread's accumulators, by its row `r` and its column `c`.
template <int MmaM, int Columns>
struct Accumulators {
  static constexpr int kRows = 2 * MmaM, kPerRow = Columns / 4, kCount = kRows * kPerRow;
  float values[kCount];

  __device__ float& operator()(int r, int c) { return values[r / 2 * 2 * kPerRow + c / 2 * 4 + r % 2 * 2 + c % 2]; }

  // In the tile, after fragment_column().
  static __device__ constexpr int column(int c) { return c / 2 * 8 + c % 2; }

  template <class Change>
  __device__ void change_row(int r, Change change) {
    CUTE_UNROLL
    for (int c = 0; c < kPerRow; ++c) (*this)(r, c) = change((*this)(r, c), column(c));
  }

  __device__ void scale(const float (&multipliers)[kRows]) {
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) change_row(r, [&](float x, int) { return x * multipliers[r]; });
  }
};

}  // namespace codegen::attention
