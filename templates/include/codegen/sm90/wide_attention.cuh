// Attention for heads of 512, and for latent attention, whose K has 64 columns more.
//
// No warpgroup has the registers for all of a row's sums, so two take half of V's columns each. The first finds the
// scores and their weights, and hands those to the second through shared memory.
//
// Two stages fill what Q leaves of shared memory. Where V is K's first columns, each holds a block that serves as both.
// Otherwise one holds K and the other V, so that each is loaded while the other is multiplied.
#pragma once

#include <codegen/sm90/attention_products.cuh>
#include <codegen/sm90/attention_start.cuh>
//
#include <cutlass/arch/reg_reconfig.h>

namespace codegen::sm90 {

template <class Kernel>
class WideAttention {
  using Q = typename Kernel::Q;
  using K = typename Kernel::K;
  using V = typename Kernel::V;  // and K's first columns
  using Mask = typename Kernel::Mask;
  using Products = AttentionProducts<Kernel>;
  using Weights = typename Products::Weights;
  static constexpr int kKeys = Products::kKeys, kHalf = Products::kColumns, kRest = K::kWidth - V::kWidth;
  using Rest = RowPerKey<typename K::Element, kKeys, K::kInner, K::kInner>;
  using Rows = attention::WarpRows<1, 64>;
  using Scorer = attention::Scorer<typename Kernel::Score, kKeys, Rows>;
  using Softmax = attention::Softmax<Rows::kPerThread>;
  using Output = attention::Output<typename Q::Element, kHalf, 4, Kernel::kConsumerRegisters>;
  using BlockRing = Ring<2>;
  using Handover = Ring<1, true>;
  static constexpr int kVectors = sizeof(Weights) / sizeof(uint4);
  static_assert(Kernel::kStages == 2 && Kernel::kQueryStages == 1 && (kRest == 0 || kRest == Rest::kWidth));

  struct Totals {
    attention::Total rows[Rows::kPerThread];
    __device__ attention::Total total(int r) const { return rows[r]; }
  };

  struct Shared {
    typename Products::Storage tiles;
    // What each thread of the first warpgroup hands to its twin: for each block, and then at the piece's end.
    union {
      uint4 weights[kVectors][128];
      Totals totals[128];
    };
    float2 multipliers[128];
    PieceQueue<kKeys, Mask> pieces;
    Ring<1> q;
    BlockRing blocks;
    Handover handover;
    Barrier landed;

    __device__ void init_barriers() {
      pieces.init(3 + 8);
      q.init(4);
      blocks.init(8, 2);  // K's last columns count as a second load
      handover.init(4, 4);
      landed.init(1);
    }
  };

 public:
  static constexpr int kThreads = 384;
  static constexpr int kSharedBytes = sizeof(Shared);

  struct Inputs {
    HeadMatrix q, k, v;
    int query_rows;  // of Q's box
    PagedRuns pages;
    float scale;
    Mask mask;
    HeadMatrix rest;  // of K's columns
    bool v_is_k;
    int slots;  // of partial results, which each half of the columns has its own of
  };

  // The host divides the work and encodes the tensor maps by these numbers, so an edit must not change them.
  static constexpr bool is_launched_as(const int (&tile)[2], const int (&boxes)[3]) {
    return has_boxes<Q, K, V>(tile, boxes);
  }

  template <class... Operands>
  static __device__ void run(const Inputs& in, const Output& output, const attention::Schedule& schedule,
                             const Operands&... operands) {
    const int warp = cutlass::canonical_warp_idx_sync();
    auto& shared = start_attention<Shared>(in, schedule, warp);

    if (warp < 4) {
      cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
      if (warp == 0) shared.pieces.deal(schedule, in.mask);
      if (warp == 1) shared.pieces.template load_queries<Q>(in.q, in.query_rows, shared.q, shared.tiles.q);
      if (warp == 2) load_blocks(in, schedule, shared);
      if (warp == 3) load_rests(in, shared);
    } else {
      cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
      Consumer consumer(shared, warp - 4, in.v_is_k);
      if (warp < 8) {
        shared.pieces.for_each([&](const Piece& piece) { consumer.lead(piece, in, output, operands...); });
      } else {
        const Output second = output.beside(in.slots);
        shared.pieces.for_each([&](const Piece& piece) { consumer.follow(piece, second); });
      }
    }
  }

 private:
  static __device__ void load_blocks(const Inputs& in, const attention::Schedule& schedule, Shared& shared) {
    typename BlockRing::State state;
    LiveLoader<V> values(in.pages, schedule.problem, shared.landed);
    shared.pieces.for_each_block(in.mask, !schedule.in_turn, [&](const Piece& piece, int key) {
      CUTE_NO_UNROLL
      for (int load = 0; load < 2 - in.v_is_k; ++load, ++state) {
        auto* tile = shared.tiles.k[state.index()];
        const Claim claim = shared.blocks.claim(state);
        if (load == 0 && !in.v_is_k) {
          V::load(in.k, in.pages, piece, key, claim, tile);
        } else {
          values.load(in.v, piece, key, claim, tile);
        }
      }
    });
  }

  // By a warp of its own, since working out a second load would hold up a block for as long as loading the first.
  static __device__ void load_rests(const Inputs& in, Shared& shared) {
    typename BlockRing::State state;
    shared.pieces.for_each_block(in.mask, false, [&](const Piece& piece, int key) {
      CUTE_NO_UNROLL
      for (int load = 0; load < 2 - in.v_is_k; ++load, ++state) {
        const Claim claim = shared.blocks.claim(state);
        if (kRest > 0 && load == 0) {
          Rest::load(in.rest, in.pages, piece, key, claim, shared.tiles.k[state.index()] + V::kElements);
        } else {
          claim.leads_copy(0);
        }
      }
    });
  }

  class Consumer {
   public:
    __device__ Consumer(Shared& shared, int warp, bool v_is_k)
        : shared_(shared), products_(shared.tiles, 0, warp / 4), rows_{warp % 4 * 16}, v_is_k_(v_is_k) {}

    template <class... Operands>
    __device__ void lead(const Piece& piece, const Inputs& in, const Output& output, const Operands&... operands) {
      output.prepare(piece, rows_);
      typename Products::Sums sums{};
      Softmax softmax;
      output.start(piece, rows_, softmax);
      const Scorer scorer(piece, output.packing, rows_, in.scale);
      const int first = uniform(piece.key), end = first + uniform(piece.blocks) * Mask::kStep;
      if (first != end) shared_.q.wait(q_);
      CUTE_NO_UNROLL
      for (int place = first; place != end; place += Mask::kStep) {
        typename Products::Scores scores;
        shared_.blocks.wait(block_);
        products_.start_scores(0, block_.index(), scores);
        Products::template finish<0>(scores);
        if (!v_is_k_) shared_.blocks.release(block_), shared_.blocks.release(block_), ++block_;  // for both
        if (place + Mask::kStep == end) shared_.q.release(q_), ++q_;
        scorer.apply(scores, in.mask.key_at(place), operands...);
        in.mask.hide(scores, place, piece, output.packing, rows_);
        const auto rescaling = softmax.weigh(scores, scorer.exponent_scale());
        Weights weights = Products::narrow(scores);
        give([&](int thread) {
          CUTE_UNROLL
          for (int i = 0; i < kVectors; ++i) shared_.weights[i][thread] = reinterpret_cast<const uint4*>(&weights)[i];
          shared_.multipliers[thread] = {rescaling.multipliers[0], rescaling.multipliers[1]};
        });
        add(weights, rescaling, sums);
      }
      const Totals totals{{softmax.total(0), softmax.total(1)}};
      give([&](int thread) { shared_.totals[thread] = totals; });
      output.write(piece, rows_, sums, totals, 1.0f, shared_.pieces.one_wave());
    }

    __device__ void follow(const Piece& piece, const Output& output) {
      output.prepare(piece, rows_);
      typename Products::Sums sums{};
      CUTE_NO_UNROLL
      for (int left = uniform(piece.blocks); left > 0; --left) {
        Weights weights;
        float2 multipliers;
        take([&](int thread) {
          CUTE_UNROLL
          for (int i = 0; i < kVectors; ++i) reinterpret_cast<uint4*>(&weights)[i] = shared_.weights[i][thread];
          multipliers = shared_.multipliers[thread];
        });
        if (!v_is_k_) ++block_;
        const bool needed = __any_sync(~0u, multipliers.x != 1.0f || multipliers.y != 1.0f);
        add(weights, {needed, {multipliers.x, multipliers.y}}, sums);
      }
      Totals totals;
      take([&](int thread) { totals = shared_.totals[thread]; });
      output.write(piece, rows_, sums, totals, 1.0f, shared_.pieces.one_wave());
    }

   private:
    __device__ void add(Weights& weights, const attention::Rescaling<2>& rescaling, typename Products::Sums& sums) {
      if (__builtin_expect(rescaling.needed, false)) sums.scale(rescaling.multipliers);
      shared_.blocks.wait(block_);
      products_.start_sums(weights, block_.index(), sums);
      Products::template finish<0>(sums);
      shared_.blocks.release(block_);
      ++block_;
    }

    template <class Write>
    __device__ void give(Write write) {
      Barrier& full = shared_.handover.acquire(handed_);
      write(threadIdx.x % 128);
      full.arrive();
      ++handed_;
    }

    template <class Read>
    __device__ void take(Read read) {
      shared_.handover.wait(handed_);
      read(threadIdx.x % 128);
      shared_.handover.release(handed_);
      ++handed_;
    }

    Shared& shared_;
    Products products_;
    Rows rows_;
    bool v_is_k_;
    Ring<1>::State q_;
    typename BlockRing::State block_;
    typename Handover::State handed_;
  };
};

}  // namespace codegen::sm90
