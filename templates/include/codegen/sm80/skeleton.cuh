// The portable kernel, for any GPU from sm_80 on. It is persistent, and every warp both loads and multiplies. Where
// several blocks fit on an SM, one's epilogue falls under the others' products.
//
// A Kernel names the parts: Mainloop, Scheduler, Epilogue and Store.
#pragma once

#include <codegen/sm80/store.cuh>
#include <codegen/sm80/tiled_mainloop.cuh>

namespace codegen::sm80 {

template <class Kernel>
class Skeleton {
  using Mainloop = typename Kernel::Mainloop;
  using Scheduler = typename Kernel::Scheduler;
  using Store = typename Kernel::Store;
  using Tiles = codegen::Tiles<Kernel, Kernel::kRegisters>;

  struct alignas(128) Shared {
    union {
      typename Mainloop::Storage stages;
      char boxes[Mainloop::kWarps][Store::kBoxBytes];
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

  template <class... Operands>
  static __device__ void run(const typename Mainloop::Arguments& inputs, const typename Store::Arguments& output,
                             const Scheduler& scheduler, const Scratch& scratch, const Operands&... operands) {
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
      Mainloop::run(inputs, tile, shared.stages, sums);
      finish(sums[0], shared, output, scratch, operands...);
    }
  }

 private:
  // Operands are loaded only now, into the registers that held the fragments of A and B.
  template <class... Operands>
  static __device__ void finish(Fragment* sums, Shared& shared, const typename Store::Arguments& output,
                                const Scratch& scratch, const Operands&... operands) {
    const int warp = uniform(threadIdx.x / 32);
    const Work work = Tiles::uniform_work(shared.work);
    const auto strip = Tiles::strip_of(shared.tile, warp, output);
    const typename Tiles::template Finisher<Operands...> finish(shared.scheduler, work, shared.tile, strip, scratch,
                                                                warp);
    Store store(output, shared.boxes[warp]);
    [&](auto&&... readers) {
      finish(sums, store, operands..., readers...);
    }(typename Operands::template Reader<typename Tiles::WarpStrip>(operands, strip)...);
  }
};

}  // namespace codegen::sm80
