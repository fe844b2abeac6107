// What the stores have in common. A warp turns its fragments into rows through a box of shared memory, 16 rows by
// Columns.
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
  int rows, columns;
  const int* order;  // of a grouped product's rows, if they are scattered
};

template <class Element, int Columns>
class BoxStore {
 public:
  static constexpr int kColumns = Columns, kRowBytes = Columns * sizeof(Element), kBoxBytes = 16 * kRowBytes;

  __device__ explicit BoxStore(const Output<Element>& output) : output_(output) {}

  // For a few scattered fragments, which are not worth a box.
  template <class Strip>
  __device__ void write_one(const Strip& strip, const Fragment& fragment) const {
    const Packed packed = pack(fragment);
    const int column = strip.column + fragment_column();
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = strip.row + 8 * half + fragment_row();
      if (row >= strip.rows || column >= strip.columns) continue;
      Element* target = row_start(strip, row) + column;
      if (output_.mapped) {
        using Pair = cute::uint_byte_t<2 * sizeof(Element)>;
        *reinterpret_cast<Pair*>(target) = reinterpret_cast<const Pair*>(&packed)[half];
      } else {
        target[0] = packed[2 * half];
        if (column + 1 < strip.columns) target[1] = packed[2 * half + 1];
      }
    }
  }

 protected:
  using Packed = cutlass::Array<Element, 4>;

  // Takes the box from fragment `first` on.
  template <class Compute>
  static __device__ void compute_box(Packed (&packed)[Columns / 8], int first, Compute& compute) {
    CUTE_UNROLL
    for (int i = 0; i < Columns / 8; ++i) packed[i] = pack(compute(first + i));
  }

  static __device__ void stage_pairs(const Packed (&packed)[Columns / 8], char* buffer) {
    using Pair = cute::conditional_t<sizeof(Element) == 4, float2, cute::uint_byte_t<2 * sizeof(Element)>>;
    const auto* pairs = reinterpret_cast<const Pair*>(packed);
    CUTE_UNROLL
    for (int i = 0; i < Columns / 4; ++i) {
      at<Pair>(buffer, fragment_row() + i % 2 * 8, i / 2 * 8 + fragment_column()) = pairs[i];
    }
  }

  template <class Word, class Strip>
  __device__ void scatter(const Strip& strip, char* buffer, int row, int column) const {
    constexpr int kAcross = kRowBytes / sizeof(Word), kElements = sizeof(Word) / sizeof(Element);
#pragma unroll 4
    for (int first = 0; first < 16 * kAcross; first += 32) {
      const unsigned word = first + lane_index();
      const int y = word / kAcross, x = word % kAcross * kElements;
      if (y >= 16 || row + y >= strip.rows || column + x >= strip.columns) continue;
      *reinterpret_cast<Word*>(row_start(strip, row + y) + column + x) = at<Word>(buffer, y, x);
    }
  }

  static __device__ Packed pack(const Fragment& fragment) {
    return cutlass::NumericArrayConverter<Element, float, 4>{}(
        reinterpret_cast<const cutlass::Array<float, 4>&>(fragment));
  }

  template <class T>
  static __device__ T& at(char* buffer, int row, int column) {
    return swizzled<T, kRowBytes>(buffer, row, column * int(sizeof(Element)));
  }

  // Adjacent lanes write adjacent elements, so the stores coalesce at any alignment.
  __device__ void copy_rows(char* buffer, int batch, int row, int column) const {
    constexpr int kAcross = Columns < 32 ? Columns : 32, kDown = 32 / kAcross;
    const int x = lane_index() % kAcross, first = lane_index() / kAcross;
    const int height = ::min(16, output_.rows - row), width = output_.columns - column - x;
    Element* target = output_.data + batch * output_.batch_stride + (row + first) * output_.stride + column + x;
#pragma unroll 2
    for (int y = first; y < height; y += kDown, target += kDown * output_.stride) {
      CUTE_UNROLL
      for (int offset = 0; offset < Columns; offset += kAcross) {
        if (offset < width) target[offset] = at<Element>(buffer, y, x + offset);
      }
    }
  }

  const Output<Element>& output_;

 private:
  template <class Strip>
  __device__ Element* row_start(const Strip& strip, int row) const {
    return output_.data + strip.output_batch() * output_.batch_stride + strip.output_row(row) * output_.stride;
  }
};

}  // namespace codegen
