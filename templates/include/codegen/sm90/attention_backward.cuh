// Attention's backward pass on Hopper, with tiles of both sides. One warp loads a tile and then its blocks. Each other
// warpgroup takes 64 of the tile's rows, and converts a block's scores while another's products run.
#pragma once

#include <codegen/sm90/backward_parts.cuh>

namespace codegen::sm90 {

template <class Kernel>
class AttentionBackward {
  using Parts = BackwardParts<Kernel>;
  using Element = typename Kernel::Element;
  using Call = typename Parts::Call;
  using Own = typename Parts::Own;
  using Other = typename Parts::Other;
  using TileRing = typename Parts::TileRing;
  using BlockRing = typename Parts::BlockRing;
  using Shared = typename Parts::Stages;
  static constexpr int kRows = Kernel::kTileRows, kBlockRows = Kernel::kBlockRows, kGroups = kRows / 64;

 public:
  static constexpr int kThreads = 128 * (1 + kGroups), kSharedBytes = sizeof(Shared);
  using Inputs = typename Parts::Inputs;

  template <class... Operands>
  static __device__ void run(const Inputs& in, const Call& call, const Operands&... operands) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = cutlass::canonical_warp_idx_sync();
    if (threadIdx.x == 0) {
      shared.tiles.init(4 * kGroups), shared.ring.init(4 * kGroups), shared.landed.init(1);
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
    wait_for_inputs();
    release_next_kernel();

    if (warp < 4) {
      if constexpr (kGroups > 1) cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
      if (warp == 0) produce(in, call, shared);
      return;
    }
    if constexpr (kGroups > 1) cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
    typename TileRing::State turn;
    typename BlockRing::State state;
    for (int index = blockIdx.x; index < Tiles::count(call.problem); index += gridDim.x, ++turn) {
      shared.tiles.wait(turn);
      attention::backward::with_role<Kernel>(uniform(shared.tile[0].role), [&](auto role) {
        consume<decltype(role)::value>(call, shared, state, warp - 4, operands...);
      });
      shared.tiles.release(turn);
    }
  }

 private:
  using Tiles = attention::backward::Tiles<kRows>;

  static __device__ void produce(const Inputs& in, const Call& call, Shared& shared) {
    typename TileRing::State turn;
    typename BlockRing::State state;
    int landings = 0;
    for (int index = blockIdx.x; index < Tiles::count(call.problem); index += gridDim.x, ++turn) {
      Barrier& ready = shared.tiles.acquire(turn);
      if (lane_index() == 0) shared.tile[0] = Tiles::at(call.problem, index);
      __syncwarp();
      const auto& tile = shared.tile[0];
      Parts::load_tile(in, shared, tile, ready);  // rows that are not loaded only reach sums that are not stored

      attention::backward::Walk<kBlockRows, (Kernel::Slopes::kByKey != 0)> walk(call.problem, tile);
      for (bool more = true; more; ++state) {
        const auto block = walk.next(tile, call.mask);
        Barrier& full = shared.ring.acquire(state);
        if ((more = block.head >= 0)) Parts::load_block(in, call, shared, tile, block, state.index(), full, landings);
        if (lane_index() == 0) shared.blocks[state.index()] = block;
        full.arrive();
      }
    }
  }

  template <int Role, class... Operands>
  static __device__ void consume(const Call& call, Shared& shared, typename BlockRing::State& state, int warp,
                                 const Operands&... operands) {
    using Gradients = attention::backward::Gradients<Kernel, Role>;
    Gradients gradients(call, shared.tile[0], warp);
    CUTE_NO_UNROLL
    for (;; ++state) {
      const int stage = state.index();
      shared.ring.wait(state);
      if (uniform(shared.blocks[stage].head) < 0) break;
      typename Gradients::Scores scores, slopes{};
      if constexpr (Gradients::kOfScores) fence(slopes);
      cute::warpgroup_arrive();
      Parts::template compare<typename Own::First, Kernel::kHeadDim>(shared.own_first, warp, shared.first, stage,
                                                                     scores);
      if constexpr (Gradients::kOfScores) {
        Parts::template compare<typename Own::Second, Kernel::kHeadDimV>(shared.own_second, warp, shared.second, stage,
                                                                         slopes);
      }
      finish(scores, slopes);

      gradients.between(scores, slopes, shared.blocks[stage], shared.totals[stage], operands...);
      auto weights = narrowed<Element>(scores), excess = narrowed<Element>(slopes);
      if constexpr (Gradients::kOfScores) fence(excess), fence(gradients.first);
      if constexpr (Gradients::kOfValues) fence(weights), fence(gradients.second);
      cute::warpgroup_arrive();
      if constexpr (Gradients::kOfScores) {
        Parts::template add<typename Kernel::Instruction, typename Other::First>(excess, shared.first, stage,
                                                                                 gradients.first);
      }
      if constexpr (Gradients::kOfValues) {
        Parts::template add<typename Kernel::InstructionV, typename Other::Second>(weights, shared.second, stage,
                                                                                   gradients.second);
      }
      finish(gradients.first, gradients.second);
      shared.ring.release(state);
    }
    shared.ring.release(state);
    ++state;
    gradients.write();
  }

  template <class... Results>
  static __device__ void finish(Results&... results) {
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    (fence(results), ...);
  }
};

}  // namespace codegen::sm90
