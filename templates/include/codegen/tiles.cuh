// What every GEMM skeleton does on either side of its mainloop: finds a block's tile, and finishes a warp's sums.
#pragma once

#include <codegen/epilogue/operands.cuh>
#include <codegen/epilogue/outputs.cuh>
#include <codegen/epilogue/program.cuh>
#include <codegen/epilogue/row_arrival.cuh>
#include <codegen/epilogue/strips.cuh>
#include <codegen/functions.cuh>
#include <codegen/grouped.hpp>
#include <codegen/reduction.cuh>
#include <codegen/scheduler.hpp>

namespace codegen {

// Some iterations along K of the output tile that starts at this row and column.
struct TileWork {
  int batch, row, column, k_begin, k_count;
  int end;  // of the rows of its group, in a grouped product
  Strangers strangers;
};

// Of the output.
struct Extents {
  int rows, columns;
  const int* order;  // of a grouped product's rows, if they are scattered
};

// A thread has Registers registers.
template <class Kernel, int Registers>
class Tiles {
  using Mainloop = typename Kernel::Mainloop;
  using Scheduler = typename Kernel::Scheduler;
  using Epilogue = typename Kernel::Epilogue;
  using Strips = typename Kernel::Strips;
  using PlainStrip = typename Strips::WarpStrip;
  static constexpr int kClusterM = Mainloop::kClusterM, kClusterN = Mainloop::kClusterN, kPlane = kClusterM * kClusterN,
                       kBlocks = kPlane * Mainloop::kClusterK;
  static constexpr int kSums = Epilogue::Columns::kSums, kTileColumns = Mainloop::kTileN / Mainloop::kSums;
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
      const GroupTile tile = scheduler.place(work.tile, block_m);
      const int column = (tile.n * kClusterN + block_n) * kTileColumns;
      return {tile.group, tile.row, column, work.k_begin, work.k_count, tile.end, tile.strangers};
    } else {
      const TileCoord tile = scheduler.raster(work.tile);
      return {tile.batch, int(tile.m * kClusterM + block_m) * Mainloop::kTileM,
              int(tile.n * kClusterN + block_n) * kTileColumns, work.k_begin, work.k_count};
    }
  }

  // A warp that has no strip gets one that is outside the output.
  static __device__ WarpStrip strip_of(const TileWork& tile, int warp, const Extents& output) {
    constexpr bool kHalfSlice = Mainloop::kTileM % 16 != 0;  // whose other half has the next tile's rows
    const int end = kHalfSlice ? ::min(output.rows, tile.row + Mainloop::kTileM) : output.rows;
    const int rows = kGrouped ? tile.end : end, column = Strips::column(tile.column, warp);
    const int row = Strips::kCount < Mainloop::kWarps && warp >= Strips::kCount ? rows : tile.row + Strips::row(warp);
    if constexpr (kGrouped) {
      return {{::max(tile.batch, 0), row, column, rows, output.columns}, output.order, tile.batch < 0};
    } else {
      return {tile.batch, row, column, rows, output.columns};
    }
  }

  // Takes one warp's sums to the outputs, with those of the tile's other parts. It starts its loads when it is made.
  template <class Out, class... Ports>
  class Finisher {
    template <class Port, class Strip = WarpStrip>
    using Reader = typename Port::template Reader<Strip>;
    using Program = codegen::Program<Epilogue, Out, Ports...>;
    static constexpr int kHeld = (0 + ... + detail::kHeldRegistersOf<Reader<Ports>>);

   public:
    // Whether the epilogue has much to load, or more to do than its fragments one by one.
    static constexpr bool kIsHeavy = !Program::kFinishesFragments || (detail::kPrepares<Reader<Ports>> || ...);

    __device__ Finisher(const Scheduler& scheduler, const Work& work, const WarpStrip& strip, const Scratch& scratch,
                        int warp)
        : scheduler_(scheduler),
          work_(work),
          strip_(strip),
          shared_(Scheduler::kSharesTiles && work.part >= 0 && !strip.outside()),
          reduction_(scratch, blockIdx.x % kPlane * Strips::kCount + warp) {
      if constexpr (Scheduler::kSharesTiles) {
        if (shared_) reduction_.prepare(scheduler.shared_index(work.tile));
      }
    }

    // Returns whether this warp has finished the strip.
    template <class Store>
    __device__ bool operator()(Fragment* sums, Store& store, const Out& out, const Ports&... ports, Reader<Out>& writer,
                               Reader<Ports>&... readers) const {
      if constexpr (Scheduler::kSharesTiles) {
        if (shared_ && !collect(sums, out, ports...)) return false;
      }
      if (strip_.outside()) return false;
      const auto write = [&](int fragment, const Fragment& result) { writer.take(fragment, result, store); };
      Program::template run<WarpStrip>(sums, store, write, readers...);
      return true;
    }

   private:
    // Returns whether `sums` are now the whole tile's, and still to be finished.
    __device__ bool collect(Fragment* sums, const Out& out, const Ports&... ports) const {
      const SharedTile parts = scheduler_.shared_tile(work_.tile);
      if constexpr (!Program::kFinishesFragments) {
        return reduction_.collect_whole(parts, work_.part, sums);
      } else {
        if (reduction_.collect(parts, work_.part, sums)) return true;
        using One = decltype(strip_.only(0));
        DirectStore direct;
        const auto finish = [&](const One& one, const Fragment* sum) {
          Fragment result;
          [&](auto&&... readers) {
            prepare_at_once(readers...);
            Program::template run<One>(sum, direct, [&](int, const Fragment& main) { result = main; }, readers...);
          }(Reader<Ports, One>(ports, one)...);
          return result;
        };
        const auto store = [&](const One& one, const Fragment& main) {
          Reader<Out, One>(out, one).take(0, main, direct);
        };
        reduction_.contribute(parts, work_.part, sums, strip_, finish, store);
        return false;
      }
    }

    const Scheduler& scheduler_;
    const Work& work_;
    const WarpStrip& strip_;
    bool shared_;
    Reduction<WarpStrip, kSums, kPlane * Strips::kCount, Registers, kHeld, Mainloop::kIntegerSums> reduction_;
  };
};

}  // namespace codegen
