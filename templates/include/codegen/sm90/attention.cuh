// The Hopper attention kernel: persistent and warp-specialised. In the first warpgroup one warp draws pieces of work,
// and the other three load Q, K and V. Each other warpgroup takes some rows of the tile through every block of keys.
//
// The tensor cores are kept busy in two ways. A warpgroup starts the next block's scores and the last block's sums
// together, and weighs those scores while the sums run. And warpgroups start their products in turn, so that one's
// softmax falls under the others' products. They also weigh a piece's first block in turn. In short sequences that
// puts one's output, and its next piece's scores, under another's softmax.
#pragma once

#include <codegen/sm90/attention_products.cuh>
#include <codegen/sm90/attention_start.cuh>
#include <codegen/sm90/attention_widening.cuh>
//
#include <cutlass/arch/reg_reconfig.h>

namespace codegen::sm90 {

template <class Kernel>
class Attention {
  using Q = typename Kernel::Q;
  using K = typename Kernel::K;
  using V = typename Kernel::V;
  using Products = AttentionProducts<Kernel>;
  static constexpr int kGroups = Products::kGroups, kWarps = 4 * kGroups, kKeys = Products::kKeys;
  using Rows = attention::WarpRows<Products::kMmaM, 64 * kGroups>;
  using Scorer = attention::Scorer<typename Kernel::Score, kKeys, Rows>;
  using Softmax = attention::Softmax<Rows::kPerThread>;
  static constexpr bool kNarrow = sizeof(typename Q::Element) == 1;
  using Result = cute::conditional_t<kNarrow, bfloat16_t, typename Q::Element>;
  using Output = attention::Output<Result, Kernel::kHeadDimV, kWarps, Kernel::kConsumerRegisters>;
  using Mask = typename Kernel::Mask;
  using Stored = Widening<Kernel>;
  static constexpr bool kWidens = Stored::kWidens, kScaled = kWidens || kNarrow;

  using QueryRing = Ring<Kernel::kQueryStages>;
  using BlockRing = Ring<Kernel::kStages>;

  struct Shared {
    struct : Products::Storage, Stored::Tiles {
    } tiles;
    PieceQueue<kKeys, Mask> pieces;
    QueryRing q;
    BlockRing k, v;
    typename Stored::Rings stored;
    Barrier landed;

    __device__ void init_barriers() {
      pieces.init(3 + kWarps + 4 * kWidens);
      q.init(kWarps);
      k.init(kWarps, Stored::kWidensK ? 4 : 1);
      v.init(kWarps, kWidens ? 4 : 1);
      if constexpr (kWidens) stored.k.init(4), stored.v.init(4);
      landed.init(1);
    }
  };

 public:
  static constexpr int kThreads = 128 * (1 + kGroups + kWidens);
  static constexpr int kSharedBytes = sizeof(Shared);

  struct Inputs {
    HeadMatrix q, k, v;
    int query_rows;  // of Q's box
    PagedRuns pages;
    float scale;
    Mask mask;
    typename Kernel::Dropout dropout;
    Scales k_scales, v_scales, q_scales;
  };

  // The host divides the work and encodes the tensor maps by these numbers, so an edit must not change them.
  static constexpr bool is_launched_as(const int (&tile)[2], const int (&boxes)[3]) {
    return has_boxes<Q, typename Stored::K, typename Stored::V>(tile, boxes);
  }

  template <class... Operands>
  static __device__ void run(const Inputs& in, const Output& output, const attention::Schedule& schedule,
                             const Operands&... operands) {
    const int warp = cutlass::canonical_warp_idx_sync();
    auto& shared = start_attention<Shared>(in, schedule, warp);

    if (warp < 4) {
      if constexpr (kThreads > 256) cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
      produce(in, schedule, shared, warp);
    } else if (kWidens && warp >= 4 + kWarps) {
      if constexpr (kWidens) Stored::run(in.mask, shared);
    } else {
      if constexpr (kThreads > 256) cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
      Consumer consumer(shared, warp - 4);
      shared.pieces.for_each([&](const Piece& piece) { consumer.attend(piece, in, output, operands...); });
    }
  }

 private:
  static __device__ void produce(const Inputs& in, const attention::Schedule& schedule, Shared& shared, int warp) {
    auto& pieces = shared.pieces;
    const auto load = [&](auto block, const HeadMatrix& x, bool asks, auto& ring, auto& tiles) {
      typename cute::remove_cvref_t<decltype(ring)>::State state;
      pieces.for_each_block(in.mask, asks, [&](const Piece& piece, int key) {
        block.load(x, in.pages, piece, key, ring.claim(state), tiles[state.index()]);
        ++state;
      });
    };
    if (warp == 0) pieces.deal(schedule, in.mask);
    if (warp == 1) pieces.template load_queries<Q>(in.q, in.query_rows, shared.q, shared.tiles.q);
    if constexpr (Stored::kWidensK) {
      if (warp == 2) load(typename Stored::K{}, in.k, !schedule.in_turn, shared.stored.k, shared.tiles.stored_k);
    } else {
      if (warp == 2) load(K{}, in.k, !schedule.in_turn, shared.k, shared.tiles.k);
    }
    if constexpr (kWidens) {
      if (warp == 3) load(typename Stored::V{}, in.v, false, shared.stored.v, shared.tiles.stored_v);
    } else {
      if (warp != 3) return;
      typename BlockRing::State state;
      LiveLoader<V> values(in.pages, schedule.problem, shared.landed);
      pieces.for_each_block(in.mask, false, [&](const Piece& piece, int key) {
        values.load(in.v, piece, key, shared.v.claim(state), shared.tiles.v[state.index()]);
        ++state;
      });
    }
  }

  class Consumer {
   public:
    __device__ Consumer(Shared& shared, int warp)
        : shared_(shared), products_(shared.tiles, warp / 4), group_(warp / 4), rows_{16 * warp} {
      if (group_ == kGroups - 1) pass_turn(kProducts), pass_turn(kFirstBlock);
    }

    template <class... Operands>
    __device__ void attend(const Piece& piece, const Inputs& in, const Output& output, const Operands&... operands) {
      output.prepare(piece, rows_);
      typename Products::Sums sums{};
      Softmax softmax;
      const auto start = [&] { output.start(piece, rows_, softmax); };
      if (const int blocks = uniform(piece.blocks)) {
        const float of_q = attention::scale_at<kNarrow>(in.q_scales, piece.batch, piece.head);
        const Scorer scorer(piece, output.packing, rows_,
                            in.scale * of_q * attention::scale_of<kScaled>(in.k_scales, piece));
        // Nothing hides a lone warpgroup's softmax, and in decoding half of a thread's rows are empty.
        const bool few_rows = Q::kRows == 64 && uniform(piece.queries * output.packing.pack <= 8);
        multiply(uniform(piece.key), blocks, sums, start, [&](auto& scores, int place) {
          scorer.apply(scores, in.mask.key_at(place), operands...);
          in.mask.hide(scores, place, piece, output.packing, rows_);
          const auto rescaling = softmax.weigh(scores, scorer.exponent_scale(), few_rows ? 1 : Rows::kPerThread);
          in.dropout.apply(scores, in.mask.key_at(place), piece, output.packing, rows_);
          return rescaling;
        });
      } else {
        start();
      }
      output.write(piece, rows_, sums, softmax, in.dropout.gain * attention::scale_of<kScaled>(in.v_scales, piece),
                   shared_.pieces.one_wave());
    }

   private:
    // `start` runs under the first scores.
    template <class Start, class Weigh>
    __device__ void multiply(int place, int blocks, typename Products::Sums& sums, Start start, Weigh weigh) {
      typename Products::Scores scores;
      const int last = place + (blocks - 1) * Mask::kStep;
      const auto release_and_weigh = [&] {
        shared_.k.release(k_);
        if (place == last) shared_.q.release(q_);
        return weigh(scores, place);
      };

      shared_.q.wait(q_);
      shared_.k.wait(k_);
      if constexpr (kGroups == 2) await_turn(kFirstBlock);
      products_.start_scores(q_.index(), k_.index(), scores);
      start();
      if constexpr (kGroups > 2) await_turn(kFirstBlock);  // a third would wait too long for its scores
      Products::template finish<0>(scores);
      release_and_weigh();
      fence(scores);
      pass_turn(kFirstBlock);
      auto weights = Products::narrow(scores);

      CUTE_NO_UNROLL
      while (place != last) {
        const auto v = k_;  // V is a block behind
        ++k_;
        place += Mask::kStep;
        shared_.k.wait(k_);
        await_turn(kProducts);
        products_.start_scores(q_.index(), k_.index(), scores);
        shared_.v.wait(v);
        products_.start_sums(weights, v.index(), sums);
        pass_turn(kProducts);
        Products::template finish<1>(scores);
        const auto rescaling = release_and_weigh();
        fence(scores);
        Products::template finish<0>(sums);
        shared_.v.release(v);
        weights = Products::narrow(scores);
        if (__builtin_expect(rescaling.needed, false)) sums.scale(rescaling.multipliers);
      }

      shared_.v.wait(k_);
      products_.start_sums(weights, k_.index(), sums);
      Products::template finish<0>(sums);
      shared_.v.release(k_);
      ++k_;
      ++q_;
    }

    // Of each turn's barriers, number g is shared by warpgroup g, which waits there, and the one before it.
    enum Turn { kProducts = 0, kFirstBlock = 4 };

    __device__ void await_turn(Turn turn) const {
      if constexpr (kGroups > 1) cutlass::arch::NamedBarrier::sync(256, turn + group_);
    }

    __device__ void pass_turn(Turn turn) const {
      const int next = group_ == kGroups - 1 ? 0 : group_ + 1;
      if constexpr (kGroups > 1) cutlass::arch::NamedBarrier::arrive(256, turn + next);
    }

    Shared& shared_;
    Products products_;
    int group_;
    Rows rows_;
    typename QueryRing::State q_;
    typename BlockRing::State k_;
  };
};

}  // namespace codegen::sm90
