// Epilogue operands. Each kind has a Reader that is made before the mainloop, where it starts its loads,
// and is asked afterwards for the fragments of its strip, once each and in order.
//
// Positions outside the output are clamped into it: their values are never stored.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/strip.cuh>

namespace codegen {

// x, and x[()] once it has been loaded.
struct Scalar {
  float value;

  template <class Strip>
  struct Reader {
    float value;
    __device__ Reader(const Scalar& scalar, const Strip&) : value(scalar.value) {}
    __device__ Fragment operator()(int) const { return {{value, value, value, value}}; }
  };
};

// x[n]. A warp holds each value once, spread over its lanes, and hands them round by shuffles.
template <class Element>
struct PerColumn {
  const Element* data;
  int64_t stride, batch_stride;

  template <class Strip>
  struct Reader {
    static constexpr int kHeld = (Strip::kColumns + 31) / 32;
    Element held[kHeld];

    __device__ Reader(const PerColumn& x, const Strip& strip) {
      CUTE_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        const int column = ::min(strip.column + 32 * i + lane_index(), strip.columns - 1);
        held[i] = x.data[strip.batch * x.batch_stride + column * x.stride];
      }
    }

    __device__ Fragment operator()(int fragment) const {
      const int column = fragment % Strip::kMmaN * 8, lane = column % 32 + fragment_column();
      const float value = float(held[column / 32]);
      const float left = __shfl_sync(~0u, value, lane), right = __shfl_sync(~0u, value, lane + 1);
      return {{left, right, left, right}};
    }
  };
};

// x[m].
template <class Element>
struct PerRow {
  const Element* data;
  int64_t stride, batch_stride;

  template <class Strip>
  struct Reader {
    Element held[Strip::kMmaM][2];

    __device__ Reader(const PerRow& x, const Strip& strip) {
      CUTE_UNROLL
      for (int i = 0; i < 2 * Strip::kMmaM; ++i) {
        const int row = strip.row + i / 2 * Strip::kMmaStride + i % 2 * 8 + fragment_row();
        held[i / 2][i % 2] =
            x.data[strip.batch * x.batch_stride + strip.output_row(::min(row, strip.rows - 1)) * x.stride];
      }
    }

    __device__ Fragment operator()(int fragment) const {
      const auto& rows = held[fragment / Strip::kMmaN];
      return {{float(rows[0]), float(rows[0]), float(rows[1]), float(rows[1])}};
    }
  };
};

// x[m, n], read as aligned pairs of adjacent columns. The first Lookahead fragments wait in registers during
// the mainloop and the rest in L2. Only the warp that stores an element uses it, so x may be the output.
template <class Element, int Lookahead>
struct PerElement {
  const Element* data;
  int64_t stride, batch_stride;
  bool needed;  // false when every use is multiplied by a zero scalar

  template <class Strip>
  struct Reader {
    static constexpr int kHeld = Lookahead < Strip::kFragments ? Lookahead : Strip::kFragments;
    using Pair = cute::uint_byte_t<2 * sizeof(Element)>;

    const PerElement& x;
    const Strip& strip;
    Pair held[kHeld][2];

    __device__ Reader(const PerElement& x, const Strip& strip) : x(x), strip(strip) {
      CUTE_UNROLL
      for (int fragment = 0; fragment < kHeld; ++fragment) load(fragment);
      if constexpr (kHeld < Strip::kFragments) prefetch();
    }

    __device__ Fragment operator()(int fragment) {
      Fragment result;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        result.values[i] = float(reinterpret_cast<const Element*>(&held[fragment % kHeld][i / 2])[i % 2]);
      }
      if (fragment + kHeld < Strip::kFragments) load(fragment + kHeld);
      return result;
    }

   private:
    __device__ const Element* row_start(int row) const {
      return x.data + strip.batch * x.batch_stride + strip.output_row(::min(row, strip.rows - 1)) * x.stride +
             strip.column;
    }

    __device__ void load(int fragment) {
      const int offset = fragment % Strip::kMmaN * 8;
      const int width = x.needed ? strip.columns - strip.column - fragment_column() : 0;
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Element* row = row_start(strip.first_row(fragment) + 8 * half + fragment_row()) + fragment_column();
        held[fragment % kHeld][half] = offset < width ? *reinterpret_cast<const Pair*>(row + offset) : Pair{};
      }
    }

    // Two lanes share a row and take its 128-byte lines in turn.
    __device__ void prefetch() const {
      constexpr int kLine = 128 / sizeof(Element);
      const int width = x.needed ? ::min(Strip::kColumns, strip.columns - strip.column) : 0;
      CUTE_UNROLL
      for (int slice = 0; slice < Strip::kMmaM; ++slice) {
        const Element* row = row_start(strip.row + slice * Strip::kMmaStride + lane_index() / 2);
        CUTE_NO_UNROLL
        for (int offset = lane_index() % 2 * kLine; offset < width; offset += 2 * kLine) {
          asm volatile("prefetch.global.L2 [%0];" ::"l"(row + offset));
        }
      }
    }
  };
};

// Calls an epilogue's scalar function on each of a fragment's four positions. A gated epilogue has two Sums,
// the second `distance` fragments after the first.
template <class Epilogue, int Sums, class... Fragments>
__device__ __forceinline__ Fragment apply_epilogue(const Fragment* sum, int distance, const Fragments&... operands) {
  Fragment result;
  CUTE_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (Sums == 2) {
      result.values[i] = Epilogue::apply(sum->values[i], sum[distance].values[i], operands.values[i]...);
    } else {
      result.values[i] = Epilogue::apply(sum->values[i], operands.values[i]...);
    }
  }
  return result;
}

}  // namespace codegen
