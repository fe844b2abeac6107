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

// Where each of a lane's rows starts. Finding that may have to wait for a load, so it is the first step.
template <class Indexed, class Strip>
struct GatheredRows {
  typename Indexed::Pointer starts[Strip::kMmaM][2];

  __device__ void find(const Indexed& x, const Strip& strip) {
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

    __device__ Reader(const GatherElements& port, const Strip& strip) : x(port.x), strip(strip) {}

    __device__ void prepare(int step) {
      if (step == 0) rows.find(x, strip);
    }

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
// fragments are loaded into registers during the mainloop, and the rest into L2. With a Period, the index repeats after
// that many columns, and one period of each slice is all that is loaded.
template <class Indexed, int Lookahead, int Period>
struct GatherPairs {
  using Element = typename Indexed::Element;
  Indexed x;

  template <class Strip>
  struct Reader {
    static constexpr int kAlong = Period ? cute::min(Period / 8, Strip::kMmaN) : Strip::kMmaN;
    static constexpr int kDistinct = Strip::kMmaM * kAlong,
                         kHeld = Period ? kDistinct : cute::min(Lookahead, kDistinct);
    static constexpr int kHeldRegisters = kHeld * sizeof(Element);
    using Pair = cute::uint_byte_t<2 * sizeof(Element)>;

    const Indexed& x;
    const Strip& strip;
    GatheredRows<Indexed, Strip> rows;
    Pair held[kHeld][2];

    __device__ Reader(const GatherPairs& port, const Strip& strip) : x(port.x), strip(strip) {}

    __device__ void prepare(int step) {
      if (step == 0) rows.find(x, strip);
      CUTE_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        if (step == 1 + i * (kPreparingSteps - 2) / kHeld) load(i);
      }
      if (step < kPreparingSteps - 1) return;
      if constexpr (kHeld < kDistinct) prefetch();
      if (x.last_extent() % 2 == 0) return;
      asm volatile("");  // this is rare, and should stay a branch
      CUTE_UNROLL
      for (int i = 0; i < kHeld; ++i) mend(i);
    }

    __device__ auto operator()(int fragment) {
      const int along = fragment % Strip::kMmaN, distinct = fragment / Strip::kMmaN * kAlong + along % kAlong;
      auto& pairs = held[distinct % kHeld];
      if (distinct >= kHeld) mend(distinct);
      if constexpr (sizeof(Pair) == 4) {  // or the first period's floats would be kept, in twice the registers
        if (along >= kAlong) asm volatile("" : "+r"(pairs[0]), "+r"(pairs[1]));
      }
      Quad<ValueOf<Element>> result;
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) result.values[i] = value_of(reinterpret_cast<const Element*>(&pairs[i / 2])[i % 2]);
      if (distinct + kHeld < kDistinct) load(distinct + kHeld);
      return result;
    }

   private:
    __device__ Position column(int distinct) const {
      return {strip.batch, 0, strip.column + distinct % kAlong * 8 + fragment_column()};
    }

    __device__ void load(int distinct) {
      int64_t offset = 0;
      const bool inside = x.template add_column<true>(column(distinct), offset);
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Element* row = rows.starts[distinct / kAlong][half];
        held[distinct % kHeld][half] =
            inside && row ? *reinterpret_cast<const Pair*>(row + offset) : missing_bits<Element, Pair>();
      }
    }

    // The array may end in the middle of a pair.
    __device__ void mend(int distinct) {
      int64_t unused = 0;
      const bool whole = x.add_column(column(distinct), unused, 1);
      CUTE_UNROLL
      for (Pair& pair : held[distinct % kHeld]) {
        if constexpr (sizeof(Element) == 8) {
          if (!whole) reinterpret_cast<Element*>(&pair)[1] = 0;
        } else {
          const Pair second = whole ? Pair(0) : Pair(~uint64_t(0) << 8 * sizeof(Element));
          pair = missing_bits<Element>() ? pair | second : pair & ~second;
        }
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

template <int Lookahead, int Period = 0, class Indexed>
__device__ GatherPairs<Indexed, Lookahead, Period> gather_pairs(const Indexed& x) {
  return {x};
}

}  // namespace codegen
