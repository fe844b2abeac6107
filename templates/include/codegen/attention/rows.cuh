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

// Word i of a quad's lane j becomes word j of its lane i.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
  CUTE_UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
    CUTE_UNROLL
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t received = __shfl_xor_sync(~0u, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? received : words[low];
      words[low + bit] = upper ? words[low + bit] : received;
    }
  }
}

// Writes the first `columns` of a thread's row `r`, if it is `live`. Each lane takes the 16 bytes of one fragment.
template <class Element, class Sums, class Finish>
__device__ void store_row(Element* row, bool live, int columns, Sums& sums, int r, Finish finish) {
  const int lane_column = lane_index() % 4 * 8;
  CUTE_UNROLL
  for (int column = 0; column < 4 * Sums::kPerRow; column += 32) {
    uint32_t words[4];
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int c = cute::min(column / 4 + 2 * i, Sums::kPerRow - 2);
      words[i] = narrow_pair<Element>(finish(sums(r, c)), finish(sums(r, c + 1)));
    }
    transpose_in_quad(words);
    if (live && column + lane_column < columns) {
      // NVVM splits a plain store here into four.
      __stwb(reinterpret_cast<uint4*>(row + lane_column + column), {words[0], words[1], words[2], words[3]});
    }
  }
}

}  // namespace codegen::attention
