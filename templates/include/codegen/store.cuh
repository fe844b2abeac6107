// What the stores have in common. A warp turns its fragments into rows through a box of shared memory, 16 rows by
// Columns. Each skeleton's Store has:
//
//   write(output, box, strip, row, column)  takes a box to that place in a matrix
//   stage(box, read)                        puts it in shared memory, and calls `read` with its address there
#pragma once

#include <codegen/strip.cuh>
#include <codegen/swizzle.cuh>
//
#include <cutlass/numeric_conversion.h>

namespace codegen {

template <class Element>
struct Output {
  int mapped;  // 0 unless rows start and end on 16 bytes
  Element* data;
  int64_t stride, batch_stride;
  const void* map;  // on Hopper

  template <class Strip>
  __device__ Element* row_start(const Strip& strip, int row) const {
    return data + strip.output_batch() * batch_stride + strip.output_row(row) * stride;
  }
};

// In registers, until it is staged.
template <class Element, int Columns>
struct Box {
  static constexpr int kFragments = Columns / 8, kRowBytes = Columns * sizeof(Element), kBytes = 16 * kRowBytes;
  using Packed = cutlass::Array<Element, 4>;

  Packed packed[kFragments];

  // Takes a strip's fragments in order, and returns whether this one has filled it.
  __device__ bool put(int fragment, const Fragment& values) {
    packed[fragment % kFragments] =
        cutlass::NumericArrayConverter<Element, float, 4>{}(reinterpret_cast<const cutlass::Array<float, 4>&>(values));
    return fragment % kFragments == kFragments - 1;
  }

  __device__ void stage_pairs(char* buffer) const {
    using Pair = cute::conditional_t<sizeof(Element) == 4, float2, cute::uint_byte_t<2 * sizeof(Element)>>;
    const auto* pairs = reinterpret_cast<const Pair*>(packed);
    CUTE_UNROLL
    for (int i = 0; i < Columns / 4; ++i) {
      at<Pair>(buffer, fragment_row() + i % 2 * 8, i / 2 * 8 + fragment_column()) = pairs[i];
    }
  }

  template <class T>
  static __device__ T& at(char* buffer, int row, int column) {
    return swizzled<T, kRowBytes>(buffer, row, column * int(sizeof(Element)));
  }

  // Copies a staged box in words of any size, to rows that may lie anywhere.
  template <class Word, class Strip>
  static __device__ void scatter(const Output<Element>& output, const Strip& strip, char* buffer, int row, int column) {
    constexpr int kAcross = kRowBytes / sizeof(Word), kElements = sizeof(Word) / sizeof(Element);
#pragma unroll 4
    for (int first = 0; first < 16 * kAcross; first += 32) {
      const unsigned word = first + lane_index();
      const int y = word / kAcross, x = word % kAcross * kElements;
      if (y >= 16 || row + y >= strip.rows || column + x >= strip.columns) continue;
      *reinterpret_cast<Word*>(output.row_start(strip, row + y) + column + x) = at<Word>(buffer, y, x);
    }
  }

  // Adjacent lanes write adjacent elements, so the stores coalesce at any alignment.
  template <class Strip>
  static __device__ void copy_rows(const Output<Element>& output, const Strip& strip, char* buffer, int row,
                                   int column) {
    constexpr int kAcross = Columns < 32 ? Columns : 32, kDown = 32 / kAcross;
    const int x = lane_index() % kAcross, first = lane_index() / kAcross;
    const int height = ::min(16, strip.rows - row), width = strip.columns - column - x;
    Element* target = output.row_start(strip, row + first) + column + x;
#pragma unroll 2
    for (int y = first; y < height; y += kDown, target += kDown * output.stride) {
      CUTE_UNROLL
      for (int offset = 0; offset < Columns; offset += kAcross) {
        if (offset < width) target[offset] = at<Element>(buffer, y, x + offset);
      }
    }
  }
};

// For a few scattered fragments, which are not worth staging.
struct DirectStore {
  template <class Element, class Strip>
  __device__ void write(const Output<Element>& output, const Box<Element, 8>& box, const Strip& strip, int first_row,
                        int first_column) const {
    const auto& packed = box.packed[0];
    const int column = first_column + fragment_column();
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + fragment_row();
      if (row >= strip.rows || column >= strip.columns) continue;
      Element* target = output.row_start(strip, row) + column;
      if (output.mapped) {
        using Pair = cute::uint_byte_t<2 * sizeof(Element)>;
        *reinterpret_cast<Pair*>(target) = reinterpret_cast<const Pair*>(&packed)[half];
      } else {
        target[0] = packed[2 * half];
        if (column + 1 < strip.columns) target[1] = packed[2 * half + 1];
      }
    }
  }
};

}  // namespace codegen
