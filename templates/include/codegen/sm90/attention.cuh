// The Hopper attention kernel: persistent and warp-specialised. In the first warpgroup one warp draws pieces of work,
// and the other three load Q, K and V. Each other warpgroup takes some rows of the tile through every block of keys.
//
// The tensor cores are kept busy in two ways. A warpgroup starts the next block's scores and the last block's sums
// together, and weighs those scores while the sums run. And warpgroups start their products in turn, so that one's
// softmax falls under the others' products. They also weigh a piece's first block in turn. In short sequences that
// puts one's output, and its next piece's scores, under another's softmax.
#pragma once

#include <codegen/attention/output.cuh>
#include <codegen/attention/scores.cuh>
#include <codegen/attention/tickets.cuh>
#include <codegen/dependency.cuh>
#include <codegen/functions.cuh>
#include <codegen/sm90/attention_loads.cuh>
#include <codegen/sm90/attention_products.cuh>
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
  using Scheduler = attention::Scheduler<kKeys, attention::Warp>;
  using Softmax = attention::Softmax<Rows::kPerThread>;
  using Output = attention::Output<typename Q::Element, Kernel::kHeadDimV, kWarps, Kernel::kConsumerRegisters>;

  static constexpr int kQueued = 4;
  using Queue = Ring<kQueued, true>;
  using QueryRing = Ring<Kernel::kQueryStages>;
  using BlockRing = Ring<Kernel::kStages>;

  struct Shared {
    typename Products::Storage tiles;
    Piece pieces[kQueued];
    int one_wave;  // no block has a second piece
    Queue queue;
    QueryRing q;
    BlockRing k, v;
    Barrier wanted;  // K's loader is nearly through its piece
    Barrier landed;  // a block of V that has keys to clear has arrived
  };

 public:
  static constexpr int kThreads = 128 * (1 + kGroups);
  static constexpr int kSharedBytes = sizeof(Shared);

  struct Inputs {
    HeadMatrix q, k, v;
    int query_rows;  // of Q's box
    PagedRuns pages;
    float scale;
  };

  // The host divides the work and encodes the tensor maps by these numbers, so an edit must not change them.
  static constexpr bool is_launched_as(const int (&tile)[2], const int (&boxes)[3]) {
    return tile[0] == Q::kRows && tile[1] == kKeys && boxes[0] == Q::kInner && boxes[1] == K::kInner &&
           boxes[2] == V::kInner;
  }

  template <class... Operands>
  static __device__ void run(const Inputs& in, const Output& output, const attention::Schedule& schedule,
                             const Operands&... operands) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = cutlass::canonical_warp_idx_sync();
    if (threadIdx.x == 5 * 32) {
      shared.queue.init(3 + kWarps);
      shared.q.init(kWarps);
      shared.k.init(kWarps);
      shared.v.init(kWarps);
      shared.wanted.init(1);
      shared.landed.init(1);
      cutlass::arch::fence_barrier_init();
    }
    if (threadIdx.x == 6 * 32) {
      cute::prefetch_tma_descriptor(in.q.block);
      cute::prefetch_tma_descriptor(in.pages.table.data ? in.k.run : in.k.block);
      cute::prefetch_tma_descriptor(in.pages.table.data ? in.v.run : in.v.block);
    }
    if (warp == 0 && !schedule.problem.ragged()) {  // the first piece then needs no input
      Scheduler scheduler(schedule.problem, schedule.division, gridDim.x);
      if (blockIdx.x < scheduler.tickets()) shared.pieces[0] = scheduler(blockIdx.x);
    }
    __syncthreads();
    release_next_kernel();
    wait_for_inputs();

    if (warp < 4) {
      if constexpr (kGroups > 1) cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
      if (warp == 0) deal(schedule, shared);
      if (warp == 1) load_q(in, shared);
      if (warp == 2) load_k(in, !schedule.in_turn, shared);
      if (warp == 3) load_v(in, schedule.problem, shared);
    } else {
      if constexpr (kGroups > 1) cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
      Consumer consumer(shared, warp - 4);
      for_each_piece(shared, [&](const Piece& piece) { consumer.attend(piece, in.scale, output, operands...); });
    }
  }

 private:
  // A ticket is drawn as late as the loads allow, so that it goes to the block that will really be free first.
  static __device__ void deal(const attention::Schedule& schedule, Shared& shared) {
    Scheduler scheduler(schedule.problem, schedule.division, gridDim.x);
    shared.one_wave = scheduler.tickets() <= gridDim.x;
    typename Queue::State state;
    for (int ticket = blockIdx.x;; ticket = attention::next_ticket(schedule, scheduler.tickets(), ticket)) {
      Barrier& full = shared.queue.acquire(state);
      Piece& piece = shared.pieces[state.index()];
      const bool finished = ticket >= scheduler.tickets();
      if (finished) {
        piece.queries = 0;
      } else if (ticket != blockIdx.x || schedule.problem.ragged()) {
        piece = scheduler(ticket);  // every lane writes the same
      }
      __syncwarp();
      if (finished || uniform(piece.part < piece.parts)) {
        full.arrive();
        if (finished) return;
        if (!schedule.in_turn) shared.wanted.wait(state.count() % 2);
        ++state;
      }
    }
  }

  template <class Work>
  static __device__ void for_each_piece(Shared& shared, Work work) {
    for (typename Queue::State state;; ++state) {
      shared.queue.wait(state);
      const Piece& piece = shared.pieces[state.index()];
      if (uniform(piece.queries) == 0) return;
      work(piece);
      __syncwarp();
      shared.queue.release(state);
    }
  }

  static __device__ void load_q(const Inputs& in, Shared& shared) {
    typename QueryRing::State state;
    for_each_piece(shared, [&](const Piece& piece) {
      if (uniform(piece.blocks) == 0) return;
      load_queries<Q>(in.q, in.query_rows, piece, shared.q.acquire(state), shared.tiles.q[state.index()]);
      ++state;
    });
  }

  // With `asks`, the dealer waits to be asked for the next piece.
  static __device__ void load_k(const Inputs& in, bool asks, Shared& shared) {
    typename BlockRing::State state;
    for_each_piece(shared, [&](const Piece& piece) {
      const int blocks = uniform(piece.blocks);
      if (asks && blocks == 0 && cute::elect_one_sync()) shared.wanted.arrive();
      CUTE_NO_UNROLL
      for (int block = 0; block < blocks; ++block, ++state) {
        if (asks && block == ::max(blocks - 2, 0) && cute::elect_one_sync()) shared.wanted.arrive();
        const int key = piece.key + block * kKeys;
        K::load(in.k, in.pages, piece, key, shared.k.acquire(state), shared.tiles.k[state.index()]);
      }
    });
  }

  // Only a piece's first block can start before the live keys, and only its last can end after them.
  static __device__ void load_v(const Inputs& in, const attention::Problem& problem, Shared& shared) {
    typename BlockRing::State state;
    int phase = 0;
    for_each_piece(shared, [&](const Piece& piece) {
      const int blocks = uniform(piece.blocks);
      CUTE_NO_UNROLL
      for (int block = 0; block < blocks; ++block, ++state) {
        const int key = piece.key + block * kKeys;
        const int begin = uniform(::max(piece.live_begin(), key) - key);
        const int end = uniform(::min(piece.live_end() - key, kKeys));
        auto* tile = shared.tiles.v[state.index()];
        Barrier& full = shared.v.acquire(state);
        // Where V itself ends with the live keys, TMA fills the rest of their run with zeros. The other rows can
        // then be cleared first, and the next block need not wait for this one to land.
        const bool ends =
            V::kRowPerKey && !problem.keys.vary() && !in.pages.table.data && key + end == problem.keys.extent;
        const bool clean = begin == 0 && (end == kKeys || ends);
        if (clean && end < kKeys) {
          V::clear(attention::count_of(end, in.pages.run) * in.pages.run, kKeys, tile);
          cutlass::arch::fence_view_async_shared();
          __syncwarp();
        }
        V::load(in.v, in.pages, piece, key, clean ? full : shared.landed, tile);
        if (clean) continue;
        shared.landed.wait(phase);
        phase ^= 1;
        V::clear(0, begin, tile);
        V::clear(end, kKeys, tile);
        cutlass::arch::fence_view_async_shared();
        __syncwarp();
        if (cute::elect_one_sync()) full.arrive();
      }
    });
  }

  class Consumer {
   public:
    __device__ Consumer(Shared& shared, int warp)
        : shared_(shared), products_(shared.tiles, warp / 4), group_(warp / 4), rows_{16 * warp} {
      if (group_ == kGroups - 1) pass_turn(kProducts), pass_turn(kFirstBlock);
    }

    template <class... Operands>
    __device__ void attend(const Piece& piece, float scale, const Output& output, const Operands&... operands) {
      output.prepare(piece, rows_);
      typename Products::Sums sums{};
      Softmax softmax;
      const auto start = [&] { output.start(piece, rows_, softmax); };
      if (const int blocks = uniform(piece.blocks)) {
        const Scorer scorer(piece, output.packing, rows_, scale);
        multiply(uniform(piece.key), blocks, sums, start, [&](auto& scores, int key) {
          scorer.apply(scores, key, operands...);
          return softmax.weigh(scores, scorer.exponent_scale());
        });
      } else {
        start();
      }
      output.write(piece, rows_, sums, softmax, uniform(shared_.one_wave));
    }

   private:
    // `start` runs under the first scores.
    template <class Start, class Weigh>
    __device__ void multiply(int key, int blocks, typename Products::Sums& sums, Start start, Weigh weigh) {
      typename Products::Scores scores;
      const int last_key = key + (blocks - 1) * kKeys;
      const auto release_and_weigh = [&] {
        shared_.k.release(k_);
        if (key == last_key) shared_.q.release(q_);
        return weigh(scores, key);
      };

      shared_.q.wait(q_);
      shared_.k.wait(k_);
      if constexpr (kGroups == 2) await_turn(kFirstBlock);
      products_.start_scores(q_.index(), k_.index(), scores);
      start();
      if constexpr (kGroups > 2) await_turn(kFirstBlock);  // a third would wait too long for its scores
      Products::template finish<0>(scores);
      release_and_weigh();
      Products::fence(scores);
      pass_turn(kFirstBlock);
      auto weights = Products::narrow(scores);

      CUTE_NO_UNROLL
      while (key != last_key) {
        const auto v = k_;  // V is a block behind
        ++k_;
        key += kKeys;
        shared_.k.wait(k_);
        await_turn(kProducts);
        products_.start_scores(q_.index(), k_.index(), scores);
        shared_.v.wait(v);
        products_.start_sums(weights, v.index(), sums);
        pass_turn(kProducts);
        Products::template finish<1>(scores);
        const auto rescaling = release_and_weigh();
        Products::fence(scores);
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
