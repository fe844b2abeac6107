// Sums the parts of a shared tile, in fp32 and always in K order, so that the epilogue runs once on the whole sum.
//
// Each warp's strip is reduced on its own, with the same warp of the other parts' blocks. Parts write their sums
// to scratch and count themselves in. The first `finishers` parts then wait for the rest:
//
//   - A single finisher keeps its own sums in registers, adds the others, and goes on to the usual epilogue.
//   - Several each take a share of the fragments, which spreads a long sum over many SMs. An epilogue that needs
//     columns together always has a single one.
//
// Progress never depends on that wait. A finisher that runs out of patience leaves, and the last part to arrive
// then finishes the whole strip, with the same bits.
#pragma once

#include <codegen/arrivals.cuh>
#include <codegen/scheduler.hpp>
#include <codegen/strip.cuh>

namespace codegen {

struct Scratch {
  uint64_t* counters;  // [shared tile][strip]
  float* partials;     // [slot][strip][fragment][lane][4]
};

// A tile has Strips strips, each with Sums accumulators for every element of the output. A thread has
// Registers registers, and the epilogue's operands wait in Held of them, which bounds the loads in flight. Integer sums
// travel as their bits.
template <class Strip, int Sums, int Strips, int Registers, int Held, bool Integer>
class Reduction {
 public:
  __device__ Reduction(const Scratch& scratch, int strip) : scratch_(scratch), strip_(strip) {}

  // Before the mainloop, which hides this load.
  __device__ void prepare(int shared_tile) { seen_ = arrivals(shared_tile).peek(); }

  // Returns whether `sums` are now the whole tile's. If not, the warp must go on to contribute().
  __device__ bool collect(const SharedTile& tile, int part, Fragment* sums) const {
    if (!has_all_but_own(tile, part)) return false;
    add_others(tile, sums);
    return true;
  }

  // In place of collect() and contribute(), for an epilogue that needs all of a strip. One warp gets true.
  __device__ bool collect_whole(SharedTile tile, int part, Fragment* sums) const {
    tile.finishers = 1;
    if (!has_all_but_own(tile, part)) {
      if (publish(tile, part, sums) == Duty::kNothing) return false;
      const float4* first = partials(tile.slot(0));
      CUTE_UNROLL
      for (int i = 0; i < kSums; ++i) reinterpret_cast<float4&>(sums[i]) = __ldcg(first + 32 * i);
    }
    add_others(tile, sums);
    return true;
  }

  // `finish(one, sums)` is the epilogue of a strip of one fragment, and `store(one, result)` takes what that returns.
  template <class Finish, class Store>
  __device__ void contribute(const SharedTile& tile, int part, const Fragment* sums, const Strip& strip, Finish finish,
                             const Store& store) const {
    const Duty duty = publish(tile, part, sums);
    if (duty == Duty::kNothing) return;

    const int shares = duty == Duty::kAll ? 1 : tile.finishers, share = duty == Duty::kAll ? 0 : part;
    const int first = Strip::kFragments * share / shares, last = Strip::kFragments * (share + 1) / shares;
    constexpr int kLoads = Registers >= 200 ? 16 : 8;
    if (tile.parts <= 8) {
      finish_fragments<kLoads / 4 / Sums, 4>(tile, strip, first, last, finish, store);
    } else {
      finish_fragments<1, kLoads / Sums>(tile, strip, first, last, finish, store);
    }
  }

 private:
  static constexpr int kSums = Strip::kFragments * Sums;

  static __device__ bool collects(const SharedTile& tile, int part) { return part == 0 && tile.finishers == 1; }

  __device__ Arrivals arrivals(int shared_tile) const {
    return Arrivals(scratch_.counters + int64_t(shared_tile) * Strips + strip_);
  }

  __device__ float4* partials(int slot) const {
    return reinterpret_cast<float4*>(scratch_.partials) + (int64_t(slot) * Strips + strip_) * kSums * 32 + lane_index();
  }

  __device__ bool has_all_but_own(const SharedTile& tile, int part) const {
    const Arrivals counter = arrivals(tile.index);
    counter.open(seen_, tile.parts);
    if (!collects(tile, part) || counter.wait(tile.parts - 1).count() != tile.parts - 1) return false;
    counter.close();
    return true;
  }

  __device__ Duty publish(const SharedTile& tile, int part, const Fragment* sums) const {
    float4* own = partials(tile.slot(part));
    CUTE_UNROLL
    for (int i = 0; i < kSums; ++i) __stcg(own + 32 * i, reinterpret_cast<const float4&>(sums[i]));
    const bool gave_up = collects(tile, part);
    return arrivals(tile.index).join(tile.parts, part < tile.finishers && !gave_up, gave_up);
  }

  static __device__ void add(Fragment& sum, float4 x) { codegen::add<Integer>(sum, {{x.x, x.y, x.z, x.w}}); }

  __device__ void add_others(const SharedTile& tile, Fragment* sums) const {
    constexpr int kSpare = Registers - Held - 4 * kSums, kLoads = kSpare >= 100 ? 16 : kSpare >= 64 ? 8 : 4;
    // The loop over parts is the inner one, or ptxas would hoist more loads than there are registers for.
    CUTE_UNROLL
    for (int first = 0; first < kSums; first += kLoads) {
      CUTE_NO_UNROLL
      for (int part = 1; part < tile.parts; ++part) {
        const float4* other = partials(tile.slot(part));
        CUTE_UNROLL
        for (int i = first; i < first + kLoads; ++i) {
          if (i < kSums) add(sums[i], __ldcg(other + 32 * i));
        }
      }
    }
  }

  // Takes Fragments fragments at a time, and Parts parts of each.
  template <int Fragments, int Parts, class Finish, class Store>
  __device__ void finish_fragments(const SharedTile& tile, const Strip& strip, int first, int last, Finish finish,
                                   const Store& store) const {
    constexpr int kWidth = Strip::kMmaN;
    constexpr float kNil = Integer ? 0.0f : -0.0f;  // adding this changes no bit, even of a zero
    constexpr float4 kZero{kNil, kNil, kNil, kNil};
    CUTE_NO_UNROLL
    for (; first < last; first += Fragments) {
      Fragment sums[Fragments * Sums];
      int offsets[Fragments * Sums];
      CUTE_UNROLL
      for (int i = 0; i < Fragments * Sums; ++i) {
        const int fragment = ::min(first + i / Sums, last - 1);
        offsets[i] = 32 * ((fragment / kWidth * Sums + i % Sums) * kWidth + fragment % kWidth);
        sums[i] = {{kZero.x, kZero.y, kZero.z, kZero.w}};
      }
      CUTE_NO_UNROLL
      for (int part = 0; part < tile.parts; part += Parts) {
        float4 terms[Parts][Fragments * Sums];
        CUTE_UNROLL
        for (int p = 0; p < Parts; ++p) {
          const float4* source = partials(tile.slot(part + p));
          CUTE_UNROLL
          for (int i = 0; i < Fragments * Sums; ++i) {
            terms[p][i] = part + p < tile.parts ? __ldcg(source + offsets[i]) : kZero;
          }
        }
        CUTE_UNROLL
        for (int p = 0; p < Parts; ++p) {
          CUTE_UNROLL
          for (int i = 0; i < Fragments * Sums; ++i) add(sums[i], terms[p][i]);
        }
      }
      Fragment results[Fragments];
      CUTE_UNROLL
      for (int i = 0; i < Fragments; ++i) {
        auto one = strip.only(::min(first + i, last - 1));
        if (first + i >= last) one.row = one.rows;  // it only fills up the batch, and must write no named output
        results[i] = finish(one, sums + i * Sums);
      }
      CUTE_UNROLL
      for (int i = 0; i < Fragments; ++i) {
        if (first + i < last) store(strip.only(first + i), results[i]);
      }
    }
  }

  const Scratch& scratch_;
  int strip_;
  Arrivals::State seen_;
};

}  // namespace codegen
