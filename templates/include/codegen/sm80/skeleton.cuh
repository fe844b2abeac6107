// The portable kernel, for any GPU from sm_80 on. It is persistent, and every warp both loads and multiplies. Where
// several blocks fit on an SM, one's epilogue falls under the others' products.
//
// A Kernel names the parts: Mainloop, Scheduler, Strips, Epilogue and Store.
#pragma once

#include <codegen/scales.cuh>
#include <codegen/sm80/store.cuh>
#include <codegen/sm80/tiled_mainloop.cuh>

namespace codegen::sm80 {

template <class Kernel>
class Skeleton {
  using Mainloop = typename Kernel::Mainloop;
  using Scheduler = typename Kernel::Scheduler;
  using Store = typename Kernel::Store;
  using Strips = typename Kernel::Strips;
  using Tiles = codegen::Tiles<Kernel, Kernel::kRegisters>;
  using Scaler = typename ScalerFor<Mainloop, 1>::Type;

  struct alignas(128) Shared {
    union {
      typename Mainloop::Storage stages;
      char buffers[cute::max(Mainloop::kWarps * Store::kWarpBytes, Strips::kSharedBytes)];
    };
    // These wait here, because the mainloop needs the registers.
    Scheduler scheduler;
    Work work;
    TileWork tile;
  };

 public:
  static constexpr int kThreads = Mainloop::kThreads;
  static constexpr int kSharedBytes = sizeof(Shared);

  // The host divides the work by these numbers, so an edit must not change them.
  static constexpr bool is_launched_as(const int (&tile)[3]) {
    return tile[0] == Mainloop::kTileM && tile[1] == Mainloop::kTileN && tile[2] == Mainloop::kTileK;
  }

  template <class... Ports>
  static __device__ void run(const typename Mainloop::Arguments& inputs, const Extents& extents,
                             const Scheduler& scheduler, const Scratch& scratch, const Ports&... ports) {
    extern __shared__ __align__(128) char memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    if (threadIdx.x == 0) shared.scheduler = scheduler;
    wait_for_inputs();
    release_next_kernel();

    for (int step = 0;; ++step) {
      __syncthreads();  // the last tile's boxes are this one's stages
      const Work work = Tiles::uniform_work(Tiles::work_at(shared.scheduler, step));
      if (work.k_count == 0) break;
      TileWork tile = Tiles::own_part(shared.scheduler, work);
      if (threadIdx.x == 0) shared.work = work, shared.tile = tile;
      if constexpr (Scheduler::kGrouped) tile.batch = ::max(tile.batch, 0);

      typename Mainloop::Sums sums;
      Scaler scaler(inputs, tile, threadIdx.x / 32, last_iteration(tile), -1);
      if constexpr (Scaler::kByStage) {
        Mainloop::run(inputs, tile, shared.stages, sums, scaler);
      } else {
        Mainloop::run(inputs, tile, shared.stages, sums);
      }
      scaler.finish(sums[0]);
      const int warp = uniform(threadIdx.x / 32);
      Strips::arrange(sums[0], shared.buffers, warp,
                      [&](Fragment* own) { finish(own, warp, shared, extents, scratch, ports...); });
    }
  }

 private:
  // Operands are loaded only now, into the registers that held the fragments of A and B.
  template <class... Ports>
  static __device__ void finish(Fragment* sums, int warp, Shared& shared, const Extents& extents,
                                const Scratch& scratch, const Ports&... ports) {
    const Work work = Tiles::uniform_work(shared.work);
    const auto strip = Tiles::strip_of(shared.tile, warp, extents);
    const typename Tiles::template Finisher<Ports...> finish(shared.scheduler, work, strip, scratch, warp);
    Store store(shared.buffers + warp * Store::kWarpBytes);
    [&](auto&&... readers) {
      prepare_at_once(readers...);
      if (!finish(sums, store, ports..., readers...)) return;
      RowArrival<typename Tiles::WarpStrip, Ports...> arrival;
      arrival.note(strip);
      arrival.start(ports...);
      arrival.finish(ports...);
    }(typename Ports::template Reader<typename Tiles::WarpStrip>(ports, strip)...);
  }
};

}  // namespace codegen::sm80
