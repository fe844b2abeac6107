// Writes a strip to the output. Each warp has its own buffers and issues its own TMA stores, so that warps
// never wait for each other in the epilogue.
#pragma once

#include <codegen/sm90/swizzle.cuh>
#include <codegen/strip.cuh>
//
#include <cutlass/numeric_conversion.h>

namespace codegen::sm90 {

// A box is 16 rows by Columns; a warp has up to Buffers of them in flight.
template <class Element_, int Columns, int Buffers>
class TmaStore {
 public:
  using Element = Element_;
  static constexpr int kColumns = Columns, kRowBytes = Columns * sizeof(Element), kBoxBytes = 16 * kRowBytes;
  static constexpr int kWarpBytes = Buffers * kBoxBytes;

  struct Arguments {
    const cute::TmaDescriptor* map;
    int mapped;  // 0 where TMA cannot address the output, whose rows are then written by ordinary stores
    Element* data;
    int64_t stride, batch_stride;
    int rows, columns;
    const int* order;  // of a grouped product's rows, if they are scattered
  };

  __device__ TmaStore(const Arguments& output, char* buffers) : output_(output), buffers_(buffers) {}

  // `compute(fragment)` is called for each fragment of the strip, in order.
  template <class Strip, class Compute>
  __device__ void write(const Strip& strip, Compute compute) {
    constexpr int kBoxFragments = Columns / 8;
    static_assert(Strip::kColumns % Columns == 0, "boxes must divide the strip");
    CUTE_UNROLL
    for (int first = 0; first < Strip::kFragments; first += kBoxFragments) {
      Packed packed[kBoxFragments];
      CUTE_UNROLL
      for (int i = 0; i < kBoxFragments; ++i) packed[i] = pack(compute(first + i));

      char* buffer = buffers_ + next_ * kBoxBytes;
      next_ = next_ + 1 == Buffers ? 0 : next_ + 1;
      cute::tma_store_wait<Buffers - 1>();
      __syncwarp();
      stage(packed, buffer);
      cute::tma_store_fence();
      __syncwarp();

      send(strip, buffer, strip.first_row(first), strip.first_column(first));
    }
  }

  // For a few scattered fragments, which are not worth a box.
  template <class Strip>
  __device__ void write_one(const Strip& strip, const Fragment& fragment) const {
    const Packed packed = pack(fragment);
    const int column = strip.column + fragment_column();
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = strip.row + 8 * half + fragment_row();
      if (row >= strip.rows || column >= strip.columns) continue;
      Element* target =
          output_.data + strip.batch * output_.batch_stride + strip.output_row(row) * output_.stride + column;
      if (output_.mapped) {
        using Pair = cute::uint_byte_t<2 * sizeof(Element)>;
        *reinterpret_cast<Pair*>(target) = reinterpret_cast<const Pair*>(&packed)[half];
      } else {
        target[0] = packed[2 * half];
        if (column + 1 < strip.columns) target[1] = packed[2 * half + 1];
      }
    }
  }

  // The buffers must outlive the stores that read them.
  __device__ void drain() const { cute::tma_store_wait<0>(); }

 private:
  using Packed = cutlass::Array<Element, 4>;

  template <class Strip>
  __device__ void send(const Strip& strip, char* buffer, int row, int column) const {
    if (!output_.mapped) {
      copy_rows(buffer, strip.batch, row, column);
    } else if (lane_index() == 0) {
      cute::SM90_TMA_STORE_3D::copy(output_.map, buffer, column, row, strip.batch);
      cute::tma_store_arrive();
    }
  }

  // TMA would write over the next group's rows, and cannot scatter. Every box counts as a store, even an empty one.
  template <class Plain>
  __device__ void send(const GroupStrip<Plain>& strip, char* buffer, int row, int column) const {
    if (!output_.mapped) {
      scatter<Element>(strip, buffer, row, column);
    } else if (strip.order || row + 16 > strip.rows) {
      scatter<uint4>(strip, buffer, row, column);
    } else if (lane_index() == 0) {
      cute::SM90_TMA_STORE_3D::copy(output_.map, buffer, column, row, 0);
    }
    cute::tma_store_arrive();
  }

  template <class Word, class Strip>
  __device__ void scatter(const Strip& strip, char* buffer, int row, int column) const {
    constexpr int kAcross = kRowBytes / sizeof(Word), kElements = sizeof(Word) / sizeof(Element);
#pragma unroll 4
    for (int first = 0; first < 16 * kAcross; first += 32) {
      const unsigned word = first + lane_index();
      const int y = word / kAcross, x = word % kAcross * kElements;
      if (y >= 16 || row + y >= strip.rows || column + x >= strip.columns) continue;
      *reinterpret_cast<Word*>(output_.data + strip.output_row(row + y) * output_.stride + column + x) =
          at<Word>(buffer, y, x);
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

  static __device__ void stage(const Packed (&packed)[Columns / 8], char* buffer) {
    const int lane = lane_index();
    if constexpr (sizeof(Element) != 2) {
      using Pair = cute::conditional_t<sizeof(Element) == 4, float2, uint16_t>;
      const auto* pairs = reinterpret_cast<const Pair*>(packed);
      CUTE_UNROLL
      for (int i = 0; i < Columns / 4; ++i) {
        at<Pair>(buffer, fragment_row() + i % 2 * 8, i / 2 * 8 + fragment_column()) = pairs[i];
      }
    } else if constexpr (Columns == 8) {
      const auto* words = reinterpret_cast<const uint32_t*>(packed);
      cute::SM90_U32x2_STSM_N::copy(words[0], words[1], at<cute::uint128_t>(buffer, lane % 16, 0));
    } else {
      CUTE_UNROLL
      for (int i = 0; i < Columns / 16; ++i) {
        const auto* words = reinterpret_cast<const uint32_t*>(packed + 2 * i);
        auto& target = at<cute::uint128_t>(buffer, lane % 16, 16 * i + lane / 16 * 8);
        cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], target);
      }
    }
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

  const Arguments& output_;
  char* buffers_;
  int next_ = 0;
};

}  // namespace codegen::sm90
