// The ports that read an operand at the element's own place. Each Reader is made before the mainloop, where it starts
// its loads. An array is also a function of a Position, so that it can be part of an index.
//
// Positions outside the output are clamped into it: their values are never stored.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/epilogue/program.cuh>

namespace codegen {

// As an epilogue sees an element. Wide integers stay what they are, so that comparisons and indices are exact.
template <class Element>
using ValueOf = cute::conditional_t<cute::is_same_v<Element, int> || cute::is_same_v<Element, int64_t>, Element, float>;

template <class Element>
__device__ ValueOf<Element> value_of(Element element) {
  return ValueOf<Element>(element);
}

// x, and x[()] once it has been loaded.
template <class Value = float>
struct Scalar {
  Value value;

  template <class Strip>
  struct Reader {
    Value value;
    __device__ Reader(const Scalar& scalar, const Strip&) : value(scalar.value) {}
    __device__ Quad<Value> operator()(int) const { return {{value, value, value, value}}; }
  };
};

// For what varies only by column. A warp holds each value once, spread over its lanes, and hands them round by
// shuffles.
template <class Element, class Strip>
struct ColumnReader {
  static constexpr int kHeld = (Strip::kColumns + 31) / 32;
  Element held[kHeld];

  template <class Source>
  __device__ ColumnReader(const Source& x, const Strip& strip) {
    CUTE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      held[i] = x(Position{strip.batch, 0, ::min(strip.column + 32 * i + lane_index(), strip.columns - 1)});
    }
  }

  __device__ Quad<ValueOf<Element>> operator()(int fragment) const {
    const int column = fragment % Strip::kMmaN * 8, lane = column % 32 + fragment_column();
    const auto value = value_of(held[column / 32]);
    const auto left = __shfl_sync(~0u, value, lane), right = __shfl_sync(~0u, value, lane + 1);
    return {{left, right, left, right}};
  }
};

// For what varies only by row.
template <class Element, class Strip>
struct RowReader {
  Element held[Strip::kMmaM][2];

  template <class Source>
  __device__ RowReader(const Source& x, const Strip& strip) {
    CUTE_UNROLL
    for (int i = 0; i < 2 * Strip::kMmaM; ++i) {
      held[i / 2][i % 2] = x(position_in(strip, strip.lane_row(i / 2 * Strip::kMmaN, i % 2), 0));
    }
  }

  __device__ Quad<ValueOf<Element>> operator()(int fragment) const {
    const auto& rows = held[fragment / Strip::kMmaN];
    return {{value_of(rows[0]), value_of(rows[0]), value_of(rows[1]), value_of(rows[1])}};
  }
};

// x[n], x[e] and x[e, n].
template <class Element>
struct PerColumn {
  const Element* data;
  int64_t stride, batch_stride;

  static constexpr bool kByColumn = true;
  __device__ Element operator()(const Position& at) const { return data[at.batch * batch_stride + at.column * stride]; }

  template <class Strip>
  using Reader = ColumnReader<Element, Strip>;
};

// x[e], where it is part of an index.
template <class Element>
struct PerGroup {
  const Element* data;
  int64_t batch_stride;

  static constexpr bool kByColumn = false;
  __device__ Element operator()(const Position& at) const { return data[at.batch * batch_stride]; }
};

// x[m].
template <class Element>
struct PerRow {
  const Element* data;
  int64_t stride, batch_stride;

  static constexpr bool kByColumn = false;
  __device__ Element operator()(const Position& at) const { return data[at.batch * batch_stride + at.row * stride]; }

  template <class Strip>
  using Reader = RowReader<Element, Strip>;
};

// x[m, n], read as aligned pairs of adjacent columns. The first Lookahead fragments are loaded into registers
// during the mainloop, and the rest into L2. Only the warp that stores an element uses it, so x may be the output.
template <class Element, int Lookahead>
struct PerElement {
  const Element* data;
  int64_t stride, batch_stride;
  bool needed;  // false when every use is multiplied by a zero scalar

  static constexpr bool kByColumn = true;
  __device__ Element operator()(const Position& at) const {
    return data[at.batch * batch_stride + at.row * stride + at.column];
  }

  template <class Strip>
  struct Reader {
    static constexpr int kHeld = Lookahead < Strip::kFragments ? Lookahead : Strip::kFragments;
    static constexpr int kHeldRegisters = kHeld * sizeof(Element);
    using Pair = cute::uint_byte_t<2 * sizeof(Element)>;

    const PerElement& x;
    const Strip& strip;
    Pair held[kHeld][2];

    __device__ Reader(const PerElement& x, const Strip& strip) : x(x), strip(strip) {}

    __device__ void prepare(int step) {
      CUTE_UNROLL
      for (int fragment = 0; fragment < kHeld; ++fragment) {
        if (step == fragment * (kPreparingSteps - 1) / kHeld) load(fragment);
      }
      if (kHeld < Strip::kFragments && step == kPreparingSteps - 1) prefetch();
    }

    __device__ auto operator()(int fragment) {
      Quad<ValueOf<Element>> result;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        result.values[i] = value_of(reinterpret_cast<const Element*>(&held[fragment % kHeld][i / 2])[i % 2]);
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
        const Element* row = row_start(strip.lane_row(fragment, half)) + fragment_column();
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

}  // namespace codegen
