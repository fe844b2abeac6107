// Attention's backward pass on Hopper. One warp loads a tile and then its blocks. Each other warpgroup takes 64 of the
// tile's rows, and converts a block's scores while another's products run.
#pragma once

#include <codegen/attention_backward/gradients.cuh>
#include <codegen/sm90/attention_loads.cuh>
#include <codegen/sm90/attention_registers.cuh>
//
#include <cutlass/arch/reg_reconfig.h>

namespace codegen::sm90 {

template <class Kernel>
class AttentionBackward {
  using Element = typename Kernel::Element;
  using Call = attention::backward::Call<Kernel>;
  using Tile = attention::backward::Tile;
  using Block = attention::backward::Block;
  static constexpr int kRows = Kernel::kTileRows, kBlockRows = Kernel::kBlockRows, kStages = Kernel::kStages;
  static constexpr int kGroups = kRows / 64, kOfQ = attention::backward::kOfQ;

  // Q or K, and beside it the output's gradient or V.
  template <int Rows>
  struct Pair {
    using First = RowPerKey<Element, Rows, Kernel::kWidth, Kernel::kBox>;
    using Second = RowPerKey<Element, Rows, Kernel::kWidthV, Kernel::kBoxV>;
  };
  using Own = Pair<kRows>;
  using Other = Pair<kBlockRows>;
  using TileRing = Ring<1, true>;
  using BlockRing = Ring<kStages, true>;

  struct Shared {
    alignas(1024) Element own_first[Own::First::kElements];
    alignas(1024) Element own_second[Own::Second::kElements];
    alignas(1024) Element first[kStages][Other::First::kElements];
    alignas(1024) Element second[kStages][Other::Second::kElements];
    attention::backward::QueryTotals totals[kStages][kBlockRows];
    Block blocks[kStages];
    Tile tile;
    TileRing tiles;
    BlockRing ring;
    Barrier landed;
  };

 public:
  static constexpr int kThreads = 128 * (1 + kGroups), kSharedBytes = sizeof(Shared);

  struct Inputs {
    HeadMatrix q, k, v, dout;  // whose boxes have a block's rows
  };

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
      attention::backward::with_role<Kernel>(uniform(shared.tile.role), [&](auto role) {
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
      if (lane_index() == 0) shared.tile = Tiles::at(call.problem, index);
      __syncwarp();
      const Tile& tile = shared.tile;
      const bool of_q = tile.role == kOfQ;
      // Rows that are not loaded only reach sums that are not stored.
      for (int row = 0; row < tile.live && lane_index() == 0; row += kBlockRows) {
        load<Own>(in, of_q, tile.batch, tile.head, tile.own().begin + tile.first + row, ready, shared.own_first,
                  shared.own_second, row);
      }
      ready.arrive();

      attention::backward::Walk<kBlockRows, (Kernel::Slopes::kByKey != 0)> walk(call.problem, tile);
      for (bool more = true; more; ++state) {
        const Block block = walk.next(tile, call.mask);
        Barrier& full = shared.ring.acquire(state);
        if ((more = block.head >= 0)) load_block(in, call, shared, block, state.index(), full, landings);
        if (lane_index() == 0) shared.blocks[state.index()] = block;
        full.arrive();
      }
    }
  }

  // Beyond a sequence there may be another's rows, or NaN. Those are cleared once they have landed.
  static __device__ void load_block(const Inputs& in, const Call& call, Shared& shared, const Block& block, int stage,
                                    Barrier& full, int& landings) {
    const Tile& tile = shared.tile;
    const bool of_q = tile.role == kOfQ;
    const int live = ::max(tile.other().length - block.first, 0), position = tile.other().begin + block.first;
    const bool clears = live < kBlockRows && (of_q ? call.problem.keys.vary() : call.problem.queries.vary());
    if (lane_index() == 0) {
      load<Other>(in, !of_q, tile.batch, of_q ? block.head / call.problem.group : block.head, position,
                  clears ? shared.landed : full, shared.first[stage], shared.second[stage], 0);
      if (clears) shared.landed.arrive();
    }
    for (int row = lane_index(); row < kBlockRows && !of_q; row += 32) {
      shared.totals[stage][row] = call.totals_of(tile, block.head, block.first + row);
    }
    if (!clears) return;
    shared.landed.wait(landings++ % 2);
    __syncwarp();  // or the first lane could start the next phase before another has seen this one
    Other::First::clear(live, kBlockRows, shared.first[stage]);
    Other::Second::clear(live, kBlockRows, shared.second[stage]);
    cutlass::arch::fence_view_async_shared();
  }

  // A block's rows of both arrays of one side, to the tiles' rows from `row` on.
  template <class Arrays>
  static __device__ void load(const Inputs& in, bool queries, int batch, int head, int position, Barrier& full,
                              Element* first, Element* second, int row) {
    const HeadMatrix x = queries ? in.q : in.k, y = queries ? in.dout : in.v;
    full.expect_transaction(kBlockRows * (Arrays::First::kRowBytes + Arrays::Second::kRowBytes));
    Arrays::First::copy(x.block, full, first, row, 0, position, head * x.by_head, batch * x.by_batch);
    Arrays::Second::copy(y.block, full, second, row, 0, position, head * y.by_head, batch * y.by_batch);
  }

  template <int Role, class... Operands>
  static __device__ void consume(const Call& call, Shared& shared, typename BlockRing::State& state, int warp,
                                 const Operands&... operands) {
    using Gradients = attention::backward::Gradients<Kernel, Role>;
    Gradients gradients(call, shared.tile, warp);
    CUTE_NO_UNROLL
    for (;; ++state) {
      const int stage = state.index();
      shared.ring.wait(state);
      if (uniform(shared.blocks[stage].head) < 0) break;
      typename Gradients::Scores scores, slopes{};
      if constexpr (Gradients::kOfScores) fence(slopes);
      cute::warpgroup_arrive();
      compare<typename Own::First, typename Other::First>(shared.own_first, warp, shared.first, stage, scores);
      if constexpr (Gradients::kOfScores) {
        compare<typename Own::Second, typename Other::Second>(shared.own_second, warp, shared.second, stage, slopes);
      }
      finish(scores, slopes);

      gradients.between(scores, slopes, shared.blocks[stage], shared.totals[stage], operands...);
      auto weights = narrowed<Element>(scores), excess = narrowed<Element>(slopes);
      if constexpr (Gradients::kOfScores) fence(excess), fence(gradients.first);
      if constexpr (Gradients::kOfValues) fence(weights), fence(gradients.second);
      cute::warpgroup_arrive();
      if constexpr (Gradients::kOfScores) {
        add<typename Kernel::Instruction, typename Other::First>(excess, shared.first, stage, gradients.first);
      }
      if constexpr (Gradients::kOfValues) {
        add<typename Kernel::InstructionV, typename Other::Second>(weights, shared.second, stage, gradients.second);
      }
      finish(gradients.first, gradients.second);
      shared.ring.release(state);
    }
    shared.ring.release(state);
    ++state;
    gradients.write();
  }

  // result = the warpgroup's rows of the tile, times the transpose of a block.
  template <class Rows, class Columns, class Result>
  static __device__ void compare(const void* tile, int warp, const void* blocks, int stage, Result& result) {
    using namespace cute;
    MMA_Atom<typename Kernel::ScoreInstruction> mma;
    const Tensor a =
        Descriptors<Element, Major::K, Rows::kInner, kRows, Rows::kWidth>::template of<1>(tile, warp / 4 * 64);
    const Tensor b =
        Descriptors<Element, Major::K, Rows::kInner, kBlockRows, Rows::kWidth>::template of<kStages>(blocks);
    Tensor sums = tensor(result);
    CUTE_UNROLL
    for (int step = 0; step < Rows::kWidth / 16; ++step) {
      mma.accumulate_ = step ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
      gemm(mma, a(_, _, step, 0), b(_, _, step, stage), sums);
    }
  }

  // result += weights, times a block.
  template <class Instruction, class Rows, class Weights, class Result>
  static __device__ void add(Weights& weights, const void* blocks, int stage, Result& result) {
    using namespace cute;
    const Tensor a =
        make_tensor(make_rmem_ptr(reinterpret_cast<Element*>(&weights)), Shape<_8, _1, Int<kBlockRows / 16>>{});
    const Tensor b =
        Descriptors<Element, Major::MN, Rows::kInner, Rows::kWidth, kBlockRows>::template of<kStages>(blocks);
    Tensor sums = tensor(result);
    CUTE_UNROLL
    for (int step = 0; step < kBlockRows / 16; ++step) {
      gemm(MMA_Atom<Instruction>{}, a(_, _, step), b(_, _, step, stage), sums);
    }
  }

  template <class... Results>
  static __device__ void finish(Results&... results) {
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    (fence(results), ...);
  }
};

}  // namespace codegen::sm90
