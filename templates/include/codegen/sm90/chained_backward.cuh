// Attention's backward pass on Hopper, as `chain.cuh` divides it. One warp loads, and two are couriers. Two warpgroups
// take 64 of the tile's keys each, and half of each block's term. They take turns at the tensor cores:
//
//   first   | scores |  weights  | dV dK dQ |  term   | scores |
//   second     term  | scores |  weights    | dV dK dQ |  term
#pragma once

#include <codegen/sm90/backward_parts.cuh>
#include <codegen/sm90/chain_terms.cuh>

namespace codegen::sm90 {

template <class Kernel>
class ChainedBackward {
  using Parts = BackwardParts<Kernel>;
  using Element = typename Kernel::Element;
  using Call = typename Parts::Call;
  using Tile = typename Parts::Tile;
  using Block = typename Parts::Block;
  using Own = typename Parts::Own;
  using Other = typename Parts::Other;
  using Chains = attention::backward::Chains;
  using Link = attention::backward::Link;
  using Named = cutlass::arch::NamedBarrier;
  using TileState = typename Parts::TileRing::State;
  using BlockState = typename Parts::BlockRing::State;
  static constexpr int kRows = Kernel::kTileRows, kBlockRows = Kernel::kBlockRows;
  static_assert(kRows == 128 && kBlockRows * Kernel::kWidth == 2 * 64 * 64 && Kernel::kBox == 64);

  struct Shared {
    typename Parts::Stages stages;
    alignas(1024) Element slopes[2][kRows * kBlockRows];  // a row for each key, in slabs of 64 queries
    ChainTerms::Buffer terms[2];
    Link links[Kernel::kStages];
    Barrier fetched[2];
  };

 public:
  static constexpr int kThreads = 384, kSharedBytes = sizeof(Shared);
  using Inputs = typename Parts::Inputs;

  static __device__ void run(const Inputs& in, const Call& call, const Chains& chains) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    auto& stages = shared.stages;
    const int warp = cutlass::canonical_warp_idx_sync();
    if (threadIdx.x == 0) {
      stages.tiles.init(8), stages.ring.init(8 + 2), stages.landed.init(1);
      shared.fetched[0].init(1), shared.fetched[1].init(1);
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
    wait_for_inputs();
    release_next_kernel();

    if (warp < 4) {
      cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
      if (warp == 0) produce(in, call, chains, shared);
      if (warp == 1 || warp == 2) carry(chains, shared, warp - 1);
      return;
    }
    cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
    Consumer consumer{call, shared, warp - 4};
    if (warp >= 8) consumer.pass_turn();
    for (TileState turn;; ++turn) {
      stages.tiles.wait(turn);
      const Tile& tile = stages.tile[turn.count() % 3];
      if (!uniform(tile.role)) return;
      consumer.take(tile, turn);
    }
  }

 private:
  using Tiles = attention::backward::Tiles<kRows>;
  using Scores = attention::Accumulators<1, kBlockRows>;
  static constexpr bool kMasked = cute::is_same_v<typename Kernel::Mask, attention::backward::Mask>;
  using Walk = cute::conditional_t<kMasked, attention::backward::MaskedChainWalk<kRows, kBlockRows>,
                                   attention::backward::ChainWalk<kRows, kBlockRows>>;
  // Barrier kTurn + g is shared by warpgroup g, which waits there, and the other.
  static constexpr int kTurn = ChainTerms::kBarriers, kSlopes = kTurn + 2;

  // A tile's first block is loaded while the consumers still hold the last tile.
  static __device__ void produce(const Inputs& in, const Call& call, const Chains& chains, Shared& shared) {
    auto& stages = shared.stages;
    const auto& problem = call.problem;
    BlockState state;
    int landings = 0;
    const auto queue = [&](const Tile& tile, const Block& block, const Link& link) {
      Barrier& full = stages.ring.acquire(state);
      if (lane_index() == 0) stages.blocks[state.index()] = block, shared.links[state.index()] = link;
      if (block.head >= 0) Parts::load_block(in, call, stages, tile, block, state.index(), full, landings);
      full.arrive(), ++state;
    };
    for (TileState turn;; ++turn) {
      const int ticket = uniform(lane_index() == 0 ? atomicAdd(chains.words, 1) : 0);
      const bool more = ticket < problem.shares[0].count;
      const int index = more ? chains.tile_of(problem.shares[0], ticket) : 0;
      Tile& tile = stages.tile[turn.count() % 3];
      if (lane_index() == 0) tile = more ? Tiles::at(problem, index) : Tile{};
      __syncwarp();
      if (!more) return queue(tile, {-1}, {Link::kNoMoreTiles}), stages.tiles.acquire(turn).arrive();

      const bool follows = Tiles::follows(problem, tile, index % problem.shares[0].tiles);
      Walk walk(problem, tile, follows, call.mask);
      for (bool first = true, live = true; live; first = false, walk.advance(problem, tile)) {
        live = !walk.done();
        queue(tile, live ? walk.block(problem, tile) : Block{-1},
              live ? walk.link(problem, chains, tile) : Link{Link::kNoMoreBlocks});
        if (first) Parts::load_tile(in, stages, tile, stages.tiles.acquire(turn));
      }
    }
  }

  static __device__ void carry(const Chains& chains, Shared& shared, int group) {
    BlockState state;
    ChainTerms(shared.terms[group], group).carry(chains, shared.fetched[group], [&] {
      shared.stages.ring.wait(state);
      const Link link = shared.links[state.index()];
      shared.stages.ring.release(state), ++state;
      return link;
    });
  }

  struct Consumer {
    const Call& call;
    Shared& shared;
    int warp;
    BlockState state;

    __device__ void await_turn() const { Named::sync(256, kTurn + warp / 4); }
    __device__ void pass_turn() const { Named::arrive(256, kTurn + 1 - warp / 4); }

    __device__ void take(const Tile& tile, TileState turn) {
      auto& stages = shared.stages;
      if (const int begin = ::max(uniform(tile.live), 16 * warp); begin < 16 * warp + 16) {  // they reach the terms
        Own::First::clear(begin, 16 * warp + 16, stages.own_first);
        Own::Second::clear(begin, 16 * warp + 16, stages.own_second);
        cutlass::arch::fence_view_async_shared();
      }
      attention::Accumulators<1, Kernel::kWidth> dk{};
      attention::Accumulators<1, Kernel::kWidthV> dv{};
      CUTE_NO_UNROLL
      for (;; ++state) {
        const int stage = state.index();
        stages.ring.wait(state);
        if (uniform(stages.blocks[stage].head) < 0) break;
        Scores scores, slopes;
        await_turn();
        cute::warpgroup_arrive();
        Parts::template compare<typename Own::First, Kernel::kHeadDim>(stages.own_first, warp, stages.first, stage,
                                                                       scores);
        cute::warpgroup_commit_batch();
        Parts::template compare<typename Own::Second, Kernel::kHeadDimV>(stages.own_second, warp, stages.second, stage,
                                                                         slopes);
        cute::warpgroup_commit_batch();
        pass_turn();

        const auto* totals = stages.totals[stage] + fragment_column();
        cute::warpgroup_wait<1>(), fence(scores);
        each(scores, [&](float& x, int, int column) {
          x = attention::power2(fmaf(x, call.scale * attention::kLog2E, -totals[column].x));
        });
        if (uniform(stages.blocks[stage].partly)) {
          hide(tile, stages.blocks[stage].first, scores);
          if constexpr (kMasked) apply_mask(tile, stages.blocks[stage], scores);
        }
        cute::warpgroup_wait<0>(), fence(slopes);
        each(slopes, [&](float& x, int index, int column) { x = scores.values[index] * (x - totals[column].y); });
        auto weights = narrowed<Element>(scores), excess = narrowed<Element>(slopes);
        share(excess);

        ChainTerms::Term term;
        fence(weights), fence(excess), fence(dk), fence(dv);
        await_turn();
        cute::warpgroup_arrive();
        Parts::template add<typename Kernel::InstructionV, typename Other::Second>(weights, stages.second, stage, dv);
        Parts::template add<typename Kernel::Instruction, typename Other::First>(excess, stages.first, stage, dk);
        cute::warpgroup_commit_batch();
        if (warp < 4) Named::sync(256, kSlopes);  // the second one's turn comes after the first has shared its own
        start_term(term);
        pass_turn();

        const Block block = stages.blocks[stage];
        const Link link = shared.links[stage];
        cute::warpgroup_wait<1>(), fence(dk), fence(dv);
        stages.ring.release(state);
        cute::warpgroup_wait<0>(), fence(term);
        ChainTerms(shared.terms[warp / 4], warp / 4).pass(link, term);
        if (link.last) write_queries(tile, block, term);
      }
      stages.ring.release(state), ++state;
      stages.tiles.release(turn);
      write_tile(call.dk, tile, warp, Kernel::kHeadDim, dk, call.scale);
      write_tile(call.dv, tile, warp, Kernel::kHeadDimV, dv, 1.0f);
    }

    template <class Visit>
    static __device__ void each(Scores& scores, Visit visit) {
      CUTE_UNROLL
      for (int i = 0; i < Scores::kCount; ++i) visit(scores.values[i], i, i / 4 * 8 + i % 2);
    }

    // Each of a thread's two keys is seen by one run of the block's queries.
    __device__ void hide(const Tile& tile, int first, Scores& weights) const {
      unsigned begin[2], count[2];
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        const int row = 16 * warp + 8 * r + fragment_row(), level = tile.first + row - tile.shift;
        const int low = ::max(level - call.problem.window.right, 0);
        const int high = row < tile.live ? ::min(level + call.problem.window.left + 1, tile.q.length) : 0;
        begin[r] = low - first - fragment_column(), count[r] = high > low ? high - low : 0;
      }
      each(weights, [&](float& x, int i, int column) { x = column - begin[i / 2 % 2] < count[i / 2 % 2] ? x : 0; });
    }

    // A warp's 16 keys are in one word of each query's bits, and its lanes share out the queries.
    __device__ void apply_mask(const Tile& tile, const Block& block, Scores& weights) const {
      const MaskBits& bits = call.mask.bits;
      unsigned words[kBlockRows / 32], word;
      CUTE_UNROLL
      for (int i = 0; i < kBlockRows / 32; ++i) {
        const int query = ::min(block.first + 32 * i + lane_index(), tile.q.length - 1);
        const unsigned* row = bits.row(tile.batch, block.head, quotient(query, bits.queries));
        words[i] = bits.word(row, tile.first / 32 + warp / 2) >> warp % 2 * 16;
      }
      CUTE_UNROLL
      for (int i = 0; i < Scores::kCount; ++i) {
        const int column = i / 4 * 8 + i / 2 % 2, index = i / 4 * 4 + i % 2 * 2 + i / 2 % 2;
        if (i % 2 == 0) word = __shfl_sync(~0u, words[column / 32], column + fragment_column()) >> fragment_row();
        if (!(word >> i % 2 * 8 & 1)) weights.values[index] = 0;
      }
    }

    // Both warpgroups' terms take the slopes of all the tile's keys.
    __device__ void share(const Narrowed<Scores>& slopes) const {
      CUTE_UNROLL
      for (int i = 0; i < kBlockRows / 16; ++i) {
        Element* slab = shared.slopes[state.count() % 2] + i / 4 * 64 * kRows;
        const uint32_t* words = slopes.values + 4 * i;
        cute::SM90_U32x4_STSM_N::copy(
            words[0], words[1], words[2], words[3],
            swizzled<cute::uint128_t, 128>(slab, 16 * warp + lane_index() % 16, i % 4 * 32 + lane_index() / 16 * 16));
      }
      cutlass::arch::fence_view_async_shared();
      if (warp >= 4) Named::arrive(256, kSlopes);
    }

    // The warpgroups halve a term's queries if it has 128, and otherwise its columns.
    __device__ int first_query() const { return kBlockRows > 64 ? warp / 4 * 64 : 0; }
    __device__ int first_column() const { return kBlockRows > 64 ? 0 : warp / 4 * 64; }

    __device__ void start_term(ChainTerms::Term& term) const {
      using namespace cute;
      MMA_Atom<typename Kernel::TermInstruction> mma;
      const Tensor a =
          Descriptors<Element, Major::MN, 64, kBlockRows, kRows>::template of<2>(shared.slopes, first_query());
      const Tensor b = Descriptors<Element, Major::MN, 64, Kernel::kWidth, kRows>::template of<1>(
          shared.stages.own_first, first_column());
      Tensor sums = tensor(term);
      warpgroup_arrive();
      CUTE_UNROLL
      for (int step = 0; step < kRows / 16; ++step) {
        mma.accumulate_ = step ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
        gemm(mma, a(_, _, step, int(state.count() % 2)), b(_, _, step, 0), sums);
      }
      warpgroup_commit_batch();
    }

    __device__ void write_queries(const Tile& tile, const Block& block, ChainTerms::Term& sums) const {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        const int query = block.first + first_query() + warp % 4 * 16 + 8 * r + fragment_row();
        attention::store_row(call.dq.row(tile.batch, block.head, tile.q.begin + query) + first_column(),
                             call.dq.data && query < tile.q.length, Kernel::kHeadDim - first_column(), sums, r,
                             [&](float x) { return call.scale * x; });
      }
    }
  };
};

}  // namespace codegen::sm90
