// The ports that read an operand at a computed index.
#pragma once

#include <codegen/epilogue/indices.cuh>

namespace codegen {

// For an index that depends on only one of m and n.
template <class Indexed>
struct GatherVector : Indexed {
  using Element = typename Indexed::Element;

  template <class Strip>
  using Reader = cute::conditional_t<Indexed::kByColumn, ColumnReader<Element, Strip>, RowReader<Element, Strip>>;
};

// Where each of a lane's rows starts.
template <class Indexed, class Strip>
struct GatheredRows {
  typename Indexed::Pointer starts[Strip::kMmaM][2];

  __device__ GatheredRows(const Indexed& x, const Strip& strip) {
    CUTE_UNROLL
    for (int i = 0; i < 2 * Strip::kMmaM; ++i) {
      starts[i / 2][i % 2] = x.row_start(position_in(strip, strip.lane_row(i / 2 * Strip::kMmaN, i % 2), 0));
    }
  }

  __device__ auto operator()(int fragment, int half) const { return starts[fragment / Strip::kMmaN][half]; }
};

// For any index.
template <class Indexed>
struct GatherElements {
  Indexed x;

  template <class Strip>
  struct Reader {
    const Indexed& x;
    const Strip& strip;
    GatheredRows<Indexed, Strip> rows;

    __device__ Reader(const GatherElements& port, const Strip& strip) : x(port.x), strip(strip), rows(x, strip) {}

    __device__ auto operator()(int fragment) const {
      Quad<ValueOf<typename Indexed::Element>> result;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int column = ::min(strip.first_column(fragment) + fragment_column() + i % 2, strip.columns - 1);
        const Position at = position_in(strip, strip.lane_row(fragment, i / 2), column);
        result.values[i] = value_of(x.read(rows(fragment, i / 2), at));
      }
      return result;
    }
  };
};

// For an index that takes a lane's two columns to an aligned pair, as c[pos[m], n % 128] does. The first Lookahead
// fragments wait in registers during the mainloop and the rest in L2.
template <class Indexed, int Lookahead>
struct GatherPairs {
  using Element = typename Indexed::Element;
  Indexed x;

  template <class Strip>
  struct Reader {
    static constexpr int kHeld = Lookahead < Strip::kFragments ? Lookahead : Strip::kFragments;
    using Pair = cute::uint_byte_t<2 * sizeof(Element)>;

    const Indexed& x;
    const Strip& strip;
    GatheredRows<Indexed, Strip> rows;
    Pair held[kHeld][2];

    __device__ Reader(const GatherPairs& port, const Strip& strip) : x(port.x), strip(strip), rows(x, strip) {
      CUTE_UNROLL
      for (int fragment = 0; fragment < kHeld; ++fragment) load(fragment);
      if constexpr (kHeld < Strip::kFragments) prefetch();
    }

    __device__ auto operator()(int fragment) {
      int64_t unused = 0;  // the array may end in the middle of a pair
      const bool whole = x.add_column(column(fragment), unused, 1);
      Quad<ValueOf<Element>> result;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto value = value_of(reinterpret_cast<const Element*>(&held[fragment % kHeld][i / 2])[i % 2]);
        result.values[i] = i % 2 == 0 || whole ? value : value_of(missing<Element>());
      }
      if (fragment + kHeld < Strip::kFragments) load(fragment + kHeld);
      return result;
    }

   private:
    __device__ Position column(int fragment) const {
      return {strip.batch, 0, strip.first_column(fragment) + fragment_column()};
    }

    __device__ void load(int fragment) {
      int64_t offset = 0;
      const bool inside = x.template add_column<true>(column(fragment), offset);
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Element* row = rows(fragment, half);
        held[fragment % kHeld][half] =
            inside && row ? *reinterpret_cast<const Pair*>(row + offset) : missing_bits<Element, Pair>();
      }
    }

    // The four lanes that share a row take its 128-byte lines in turn.
    __device__ void prefetch() const {
      constexpr int kLine = 128 / sizeof(Element);
      CUTE_NO_UNROLL
      for (int column = lane_index() % 4 * kLine; column < Strip::kColumns; column += 4 * kLine) {
        int64_t offset = 0;
        if (!x.template add_column<true>({strip.batch, 0, strip.column + column}, offset)) continue;
        CUTE_UNROLL
        for (int i = 0; i < 2 * Strip::kMmaM; ++i) {
          const Element* row = rows.starts[i / 2][i % 2];
          if (row) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + offset));
        }
      }
    }
  };
};

template <class Indexed>
__device__ GatherVector<Indexed> gather_vector(const Indexed& x) {
  return {x};
}

template <class Indexed>
__device__ GatherElements<Indexed> gather_elements(const Indexed& x) {
  return {x};
}

template <int Lookahead, class Indexed>
__device__ GatherPairs<Indexed, Lookahead> gather_pairs(const Indexed& x) {
  return {x};
}

}  // namespace codegen
