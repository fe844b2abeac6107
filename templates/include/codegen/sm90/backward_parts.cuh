// What Hopper's two kernels for attention's backward pass share: their stages, their loads and their products.
#pragma once

#include <codegen/attention_backward/gradients.cuh>
#include <codegen/sm90/attention_loads.cuh>
#include <codegen/sm90/attention_registers.cuh>
//
#include <cutlass/arch/reg_reconfig.h>

namespace codegen::sm90 {

template <class Kernel>
struct BackwardParts {
  using Element = typename Kernel::Element;
  using Call = attention::backward::Call<Kernel>;
  using Tile = attention::backward::Tile;
  using Block = attention::backward::Block;
  static constexpr int kRows = Kernel::kTileRows, kBlockRows = Kernel::kBlockRows, kStages = Kernel::kStages;
  static constexpr int kOfQ = attention::backward::kOfQ;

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

  struct Stages {
    alignas(1024) Element own_first[Own::First::kElements];
    alignas(1024) Element own_second[Own::Second::kElements];
    alignas(1024) Element first[kStages][Other::First::kElements];
    alignas(1024) Element second[kStages][Other::Second::kElements];
    attention::backward::QueryTotals totals[kStages][kBlockRows];
    Block blocks[kStages];
    Tile tile[3];  // a chained kernel notes the next one while it writes the last
    TileRing tiles;
    BlockRing ring;
    Barrier landed;
  };

  struct Inputs {
    HeadMatrix q, k, v, dout;  // whose boxes have a block's rows
  };

  // Only the boxes that have live rows.
  static __device__ void load_tile(const Inputs& in, Stages& shared, const Tile& tile, Barrier& ready) {
    for (int row = 0; row < tile.live && lane_index() == 0; row += kBlockRows) {
      load<Own>(in, tile.role == kOfQ, tile.batch, tile.head, tile.own().begin + tile.first + row, ready,
                shared.own_first, shared.own_second, row);
    }
    ready.arrive();
  }

  // Beyond a sequence there may be another's rows, or NaN. Those are cleared once they have landed.
  static __device__ void load_block(const Inputs& in, const Call& call, Stages& shared, const Tile& tile,
                                    const Block& block, int stage, Barrier& full, int& landings) {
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

  // result = the warpgroup's rows of the tile, times the transpose of a block.
  template <class Rows, int Depth, class Result>
  static __device__ void compare(const void* tile, int warp, const void* blocks, int stage, Result& result) {
    using namespace cute;
    MMA_Atom<typename Kernel::ScoreInstruction> mma;
    const Tensor a =
        Descriptors<Element, Major::K, Rows::kInner, kRows, Rows::kWidth>::template of<1>(tile, warp / 4 * 64);
    const Tensor b =
        Descriptors<Element, Major::K, Rows::kInner, kBlockRows, Rows::kWidth>::template of<kStages>(blocks);
    Tensor sums = tensor(result);
    CUTE_UNROLL
    for (int step = 0; step < ceil_div(Depth, 16); ++step) {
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
};

}  // namespace codegen::sm90
