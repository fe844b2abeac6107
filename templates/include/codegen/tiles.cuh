// What every GEMM skeleton does on either side of its mainloop: finds a block's tile, and finishes a warp's sums.
#pragma once

#include <codegen/functions.cuh>
#include <codegen/grouped.hpp>
#include <codegen/operands.cuh>
#include <codegen/reduction.cuh>
#include <codegen/scheduler.hpp>
#include <codegen/store.cuh>

namespace codegen {

// Some iterations along K of the output tile that starts at this row and column.
struct TileWork {
  int batch, row, column, k_begin, k_count;
  int end;  // of the rows of its group, in a grouped product
};

// A thread has Registers registers.
template <class Kernel, int Registers>
class Tiles {
  using Mainloop = typename Kernel::Mainloop;
  using Scheduler = typename Kernel::Scheduler;
  using Epilogue = typename Kernel::Epilogue;
  using PlainStrip = typename Mainloop::WarpStrip;
  static constexpr int kClusterM = Mainloop::kClusterM, kClusterN = Mainloop::kClusterN,
                       kBlocks = kClusterM * kClusterN;
  static constexpr int kSums = Mainloop::kSums, kTileColumns = Mainloop::kTileN / kSums;
  static constexpr bool kGrouped = Scheduler::kGrouped;

 public:
  using WarpStrip = cute::conditional_t<kGrouped, GroupStrip<PlainStrip>, PlainStrip>;

  static __device__ Work work_at(const Scheduler& scheduler, int step) {
    return scheduler.work(blockIdx.x / kBlocks, gridDim.x / kBlocks, step);
  }

  static __device__ Work uniform_work(const Work& work) {
    return {uniform(work.tile), uniform(work.k_begin), uniform(work.k_count), uniform(work.part)};
  }

  // This block's part of a cluster's tile. Its batch is -1 for rows that belong to no group.
  static __device__ TileWork own_part(const Scheduler& scheduler, const Work& work) {
    const unsigned block_m = blockIdx.x % kClusterM, block_n = blockIdx.x / kClusterM % kClusterN;
    if constexpr (kGrouped) {
      const GroupTile tile = scheduler.place(work.tile);
      return {tile.group,
              int(tile.row + block_m * Mainloop::kTileM),
              int(tile.n * kClusterN + block_n) * kTileColumns,
              work.k_begin,
              work.k_count,
              tile.end};
    } else {
      const TileCoord tile = scheduler.raster(work.tile);
      return {tile.batch, int(tile.m * kClusterM + block_m) * Mainloop::kTileM,
              int(tile.n * kClusterN + block_n) * kTileColumns, work.k_begin, work.k_count};
    }
  }

  template <class Element>
  static __device__ WarpStrip strip_of(const TileWork& tile, int warp, const Output<Element>& output) {
    const int row = Mainloop::strip_row(warp), column = Mainloop::strip_column(warp);
    if constexpr (kGrouped) {
      return {{::max(tile.batch, 0), tile.row + row, tile.column + column, tile.end, output.columns}, output.order};
    } else {
      return {tile.batch, tile.row + row, tile.column + column, output.rows, output.columns};
    }
  }

  // Takes one warp's sums to the output, with those of the tile's other parts. It starts its loads when it is made.
  template <class... Operands>
  class Finisher {
   public:
    __device__ Finisher(const Scheduler& scheduler, const Work& work, const TileWork& tile, const WarpStrip& strip,
                        const Scratch& scratch, int warp)
        : scheduler_(scheduler),
          work_(work),
          strip_(strip),
          cleared_(kGrouped && tile.batch < 0),
          shared_(Scheduler::kSharesTiles && work.part >= 0 && !strip.outside()),
          reduction_(scratch, blockIdx.x % kBlocks * Mainloop::kWarps + warp) {
      if constexpr (Scheduler::kSharesTiles) {
        if (shared_) reduction_.prepare(scheduler.shared_index(work.tile));
      }
    }

    template <class Store>
    __device__ void operator()(Fragment* sums, Store& store, const Operands&... operands,
                               typename Operands::template Reader<WarpStrip>&... readers) const {
      if constexpr (Scheduler::kSharesTiles) {
        const auto finish = [&](const auto& one, const Fragment* sum) {
          using One = cute::remove_cvref_t<decltype(one)>;
          return apply_epilogue<Epilogue, kSums>(sum, 1, typename Operands::template Reader<One>(operands, one)(0)...);
        };
        if (shared_) {
          const SharedTile parts = scheduler_.shared_tile(work_.tile);
          if (!reduction_.collect(parts, work_.part, sums)) {
            return reduction_.contribute(parts, work_.part, sums, strip_, finish, store);
          }
        }
      }
      if (strip_.outside()) return;
      store.write(strip_, [&](int fragment) {
        constexpr int kWidth = WarpStrip::kMmaN;
        const Fragment* sum = sums + fragment / kWidth * kWidth * kSums + fragment % kWidth;
        const Fragment result = apply_epilogue<Epilogue, kSums>(sum, kWidth, readers(fragment)...);
        return cleared_ ? Fragment{} : result;
      });
    }

   private:
    const Scheduler& scheduler_;
    const Work& work_;
    const WarpStrip& strip_;
    bool cleared_, shared_;
    Reduction<WarpStrip, kSums, kBlocks * Mainloop::kWarps, Registers, Mainloop::kIntegerSums> reduction_;
  };
};

}  // namespace codegen
