// How accumulators lie in a warp's registers, which is the same for wgmma and mma.sync.
#pragma once

#include <codegen/prelude.cuh>

namespace codegen {

// A lane's four values of a 16x8 block: two adjacent columns of one row, then of the row 8 below.
template <class T>
struct alignas(16) Quad {
  T values[4];
};
using Fragment = Quad<float>;

// Integer sums are held as their bits.
template <bool Integer>
__device__ void add(Fragment& sum, Fragment term) {
  CUTE_UNROLL
  for (int i = 0; i < 4; ++i) {
    float &x = sum.values[i], y = term.values[i];
    x = Integer ? __uint_as_float(__float_as_uint(x) + __float_as_uint(y)) : x + y;
  }
}

// An element of the output. In a grouped product, the batch is its group.
struct Position {
  int batch, row, column;
};

__device__ __forceinline__ int fragment_row() { return lane_index() / 4; }
__device__ __forceinline__ int fragment_column() { return lane_index() % 4 * 2; }

// One warp's part of an output tile: MmaM slices of 16 rows, MmaStride rows apart, each Columns wide.
// A slice has kMmaN fragments, which are numbered along it and then slice by slice. CuTe calls the counts MMA_M and
// MMA_N.
template <int MmaM, int MmaStride, int Columns>
struct Strip {
  static constexpr int kMmaM = MmaM, kMmaStride = MmaStride, kColumns = Columns;
  static constexpr int kMmaN = Columns / 8, kFragments = MmaM * kMmaN;
  static_assert(Columns % 8 == 0);

  int batch, row, column;  // where the strip starts
  int rows, columns;       // the output's extents; the strip may lie partly or wholly outside them

  __device__ int first_row(int fragment) const { return row + fragment / kMmaN * MmaStride; }
  __device__ int first_column(int fragment) const { return column + fragment % kMmaN * 8; }
  __device__ bool outside() const { return row >= rows || column >= columns; }

  // Of a lane's upper or lower half of a fragment, and of its left or right values.
  __device__ int lane_row(int fragment, int half) const { return first_row(fragment) + 8 * half + fragment_row(); }
  __device__ bool holds_column(int fragment, int right) const {
    return fragment % kMmaN * 8 + right < columns - column - fragment_column();
  }

  // Where strips interleave, so that the next starts 16 rows on, this many share kMmaM * kMmaStride rows.
  static constexpr int kInterleaved = MmaStride / 16;
  // Numbers the strips down a column. This gives that of the one that holds `row`.
  static __device__ int number_at(unsigned row) {
    return row / (MmaM * MmaStride) * kInterleaved + row % MmaStride / 16;
  }

  static constexpr bool kGrouped = false, cleared = false;
  __device__ int output_batch() const { return batch; }
  __device__ int output_row(int row) const { return row; }

  __device__ Strip<1, 16, 8> only(int fragment) const {
    return {batch, first_row(fragment), first_column(fragment), rows, columns};
  }
};

// A strip of a grouped product. Its batch is its group, and `rows` is where that ends.
template <class Plain>
struct GroupStrip : Plain {
  static constexpr bool kGrouped = true;
  const int* order;  // which row of the output each one is, unless they are in order
  bool cleared;      // its rows belong to no group, and give zeros

  __device__ int output_batch() const { return 0; }
  __device__ int output_row(int row) const { return order ? order[row] : row; }

  __device__ GroupStrip<Strip<1, 16, 8>> only(int fragment) const { return {Plain::only(fragment), order, cleared}; }
};

// A row beyond the output becomes its last one, so that it can be read. What comes of it is never stored.
template <class Strip>
__device__ Position position_in(const Strip& strip, int row, int column) {
  return {strip.batch, strip.output_row(::min(row, strip.rows - 1)), column};
}

}  // namespace codegen
