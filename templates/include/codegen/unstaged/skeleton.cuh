// The kernel for small products and for few rows, on any GPU from sm_80 on. Their time is latency, so it has no stages,
// tensor maps or pipeline to set up: each warp loads its operands into registers, and the warps share K.
//
// A Kernel names the parts: Mainloop, Scheduler, Strips, Epilogue and Store.
#pragma once

#include <codegen/sm80/store.cuh>
#include <codegen/tiles.cuh>
#include <codegen/unstaged/strips.cuh>

namespace codegen::unstaged {

template <class Kernel>
class Skeleton {
  using Mainloop = typename Kernel::Mainloop;
  using Store = typename Kernel::Store;
  using Strips = typename Kernel::Strips;
  using Tiles = codegen::Tiles<Kernel, Kernel::kRegisters>;
  using WarpStrip = typename Tiles::WarpStrip;

  static constexpr int kBoxBytes = Mainloop::kWarps * Store::kWarpBytes;

 public:
  static constexpr int kThreads = Mainloop::kThreads;
  static constexpr int kSharedBytes = kBoxBytes + cute::max(Mainloop::kSharedBytes, Strips::kSharedBytes);

  // The host divides the work by these numbers, so an edit must not change them.
  static constexpr bool is_launched_as(const int (&tile)[3]) {
    return tile[0] == Mainloop::kTileM && tile[1] == Mainloop::kTileN && tile[2] == Mainloop::kTileK;
  }

  template <class... Ports>
  static __device__ void run(const typename Mainloop::Arguments& inputs, const Extents& extents,
                             const DataParallel& scheduler, const Scratch& scratch, const Ports&... ports) {
    extern __shared__ __align__(1024) char memory[];
    const int warp = uniform(threadIdx.x / 32);
    for (int step = 0;; ++step) {
      const Work work = Tiles::work_at(scheduler, step);
      if (work.k_count == 0) break;
      const TileWork tile = Tiles::own_part(scheduler, work);
      const Mainloop mainloop(inputs, tile, warp);
      wait_for_inputs();
      release_next_kernel();
      if (Strips::kSharedBytes && step > 0) __syncthreads();  // the last tile's sums have been read

      const WarpStrip strip = Tiles::strip_of(tile, warp, extents);
      const typename Tiles::template Finisher<Ports...> finish(scheduler, work, strip, scratch, warp);
      // The readers are arguments so that their loads start before the mainloop does.
      [&](auto&&... readers) {
        if (!strip.outside()) prepare_at_once(readers...);
        typename Mainloop::Sums products = {};
        mainloop.multiply(memory + kBoxBytes, products);
        Strips::arrange(products[0], memory + kBoxBytes, warp, !strip.outside(), [&](Fragment* sums) {
          Store store(memory + warp * Store::kWarpBytes);
          finish(sums, store, ports..., readers...);
          RowArrival<WarpStrip, Ports...> arrival;
          arrival.note(strip);
          arrival.start(ports...);
          arrival.finish(ports...);
        });
      }(typename Ports::template Reader<WarpStrip>(ports, strip)...);
    }
  }
};

}  // namespace codegen::unstaged
