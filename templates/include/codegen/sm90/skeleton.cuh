// The Hopper kernel: persistent and warp-specialised. The first warpgroup feeds a pipeline of shared-memory stages,
// with one thread unless it gathers. The other warpgroups form one team that works on each tile together, or two teams
// that take turns, so that one multiplies while the other runs its epilogue.
//
// A Kernel names the parts: Mainloop, Scheduler, Strips, Epilogue, Store and kTeams.
#pragma once

#include <codegen/scales.cuh>
#include <codegen/sm90/cluster_sum.cuh>
#include <codegen/sm90/store.cuh>
#include <codegen/sm90/tiled_mainloop.cuh>
//
#include <cutlass/arch/reg_reconfig.h>

namespace codegen::sm90 {

template <class Kernel>
class Skeleton {
  using Mainloop = typename Kernel::Mainloop;
  using Scheduler = typename Kernel::Scheduler;
  using Tiles = codegen::Tiles<Kernel, Kernel::kConsumerRegisters>;
  using Store = typename Kernel::Store;
  using Strips = typename Kernel::Strips;
  using Pipeline = typename Mainloop::Pipeline;
  using Scaler = typename ScalerFor<Mainloop, 4>::Type;
  using Turns = cutlass::OrderedSequenceBarrier<1, 2>;

  static constexpr int kTeams = Kernel::kTeams, kTeamGroups = Mainloop::kWarps / 4;
  static constexpr int kTeamThreads = 128 * kTeamGroups, kConsumerGroups = kTeams * kTeamGroups;
  static constexpr int kClusterM = Mainloop::kClusterM, kClusterN = Mainloop::kClusterN,
                       kClusterK = Mainloop::kClusterK;
  // Clusters are launched as one row, so that each stage is released to every block. Were it only released along
  // rows and columns, a block at the edge that awaits no data could run a lap ahead and free a stage still in use.
  static constexpr int kBlocks = kClusterM * kClusterN * kClusterK;
  using ClusterShape = cute::Shape<cute::Int<kBlocks>, cute::_1, cute::_1>;
  static constexpr bool kGrouped = Scheduler::kGrouped;
  using WarpStrip = typename Tiles::WarpStrip;
  using ClusterSum = cute::conditional_t<(kClusterK > 1), sm90::ClusterSum<Mainloop>, NoClusterSum>;

  static constexpr int kBoxBytes = 4 * kConsumerGroups * Store::kWarpBytes;

  // A swizzle is a function of the address, and repeats every 1024 bytes or fewer.
  struct Shared {
    char buffers[kBoxBytes + Strips::kSharedBytes];
    struct : Mainloop::Storage, ClusterSum::Storage {
    } stages;
    typename Pipeline::SharedStorage barriers;
    typename Turns::SharedStorage turns;
    // Read from the parameters, the reciprocals of its divisors would be hoisted into registers for the whole kernel.
    union {
      alignas(16) Scheduler scheduler;
      char room_for_any_scheduler[48];
    };
  };
  static_assert(sizeof(Shared::buffers) % 1024 == 0);

 public:
  static constexpr int kThreads = 128 * (1 + kConsumerGroups);
  static constexpr int kSharedBytes = sizeof(Shared);

  // The host divides the work and encodes the tensor maps by these numbers, so an edit must not change them.
  static constexpr bool is_launched_as(const int (&tile)[3], const int (&cluster)[3], const int (&boxes)[4]) {
    using A = typename Kernel::A;
    using B = typename Kernel::B;
    return tile[0] == Mainloop::kTileM && tile[1] == Mainloop::kTileN && tile[2] == Mainloop::kTileK &&
           cluster[0] == kClusterM && cluster[1] == kClusterN && cluster[2] == kClusterK && boxes[0] == A::kInner &&
           boxes[1] == A::kOuter && boxes[2] == B::kInner && boxes[3] == B::kOuter;
  }

  template <class Out, class... Ports>
  static __device__ void run(const typename Mainloop::Arguments& inputs, const Extents& extents,
                             const Scheduler& scheduler, const Scratch& scratch, const Out& out,
                             const Ports&... ports) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = cutlass::canonical_warp_idx_sync();
    // The producer finds its first tile while each of three consumer warps sets up one thing.
    TileWork first{};
    if (warp >= 4) {
      set_up(inputs, scheduler, out, shared);
      if constexpr (kBlocks > 1) cute::cluster_arrive_relaxed();
    } else {
      if constexpr (kBlocks > 1) cute::cluster_arrive_relaxed();
      if constexpr (!kIsAnInput<Scheduler>) first = part_at(scheduler, 0);
      asm volatile("" : "+r"(first.row), "+r"(first.column), "+r"(first.k_begin), "+r"(first.k_count));
    }
    __syncthreads();
    if constexpr (kBlocks > 1) cute::cluster_wait();
    release_next_kernel();

    if (warp < 4) {
      if constexpr (kConsumerGroups > 1) cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
      wait_for_inputs();
      if constexpr (kIsAnInput<Scheduler>) first = part_at(shared.scheduler, 0);
      if constexpr (Mainloop::kMayGather) {
        if (inputs.gathers()) return produce<true>(inputs, shared, first);
      }
      if (warp == 0 && cute::elect_one_sync()) produce<false>(inputs, shared, first);
    } else {
      if constexpr (kConsumerGroups > 1) cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
      const int team = kTeams == 1 ? 0 : warp >= 4 + 4 * kTeamGroups;
      Turns turns(shared.turns, {uint32_t(team), kTeamThreads});
      consume(inputs, extents, scratch, turns, shared, warp - 4, team, out, ports...);
    }
  }

 private:
  template <class Out>
  static __device__ void set_up(const typename Mainloop::Arguments& inputs, const Scheduler& scheduler, const Out& out,
                                Shared& shared) {
    if (threadIdx.x == 6 * 32) {
      inputs.prefetch();
      if (const void* map = out.tensor_map()) cute::prefetch_tma_descriptor(static_cast<const TensorMap*>(map));
    }
    auto params = pipeline_params();
    if constexpr (Mainloop::kMayGather) params.num_producers += inputs.gathers() ? 128 : 0;
    params.initializing_warp = 5;
    Pipeline::init_barriers(shared.barriers, params, ClusterShape{});
    if (threadIdx.x == 7 * 32) {
      shared.scheduler = scheduler;
      shared.stages.init();
      if constexpr (kTeams > 1) {  // Turns would leave this to warp 0, which makes none
        for (auto& barrier : shared.turns.barrier_[0]) barrier.init(kTeamThreads);
      }
    }
    cutlass::arch::fence_barrier_init();
  }

  // There is no leader, because the mainloop announces its own bytes, which vary at the edges.
  static __device__ typename Pipeline::Params pipeline_params() {
    typename Pipeline::Params params;
    params.role = Pipeline::ThreadCategory::ProducerConsumer;
    params.num_consumers = kTeamThreads;
    return params;
  }

  // Its k_count is 0 when the worker has finished.
  static __device__ TileWork part_at(const Scheduler& scheduler, int step) {
    const Work work = Tiles::work_at(scheduler, step);
    if (work.k_count == 0) return {};
    TileWork part = Tiles::own_part(scheduler, work);
    if constexpr (kGrouped) part.batch = ::max(part.batch, 0);
    return part;
  }

  template <bool Gathers>
  static __device__ void produce(const typename Mainloop::Arguments& inputs, Shared& shared, TileWork part) {
    Pipeline pipeline(shared.barriers, pipeline_params(), ClusterShape{}, cute::false_type{}, cute::false_type{});
    auto state = cutlass::make_producer_start_state<Pipeline>();
    for (int step = 1; part.k_count; part = part_at(shared.scheduler, step++)) {
      if constexpr (Gathers) {
        Mainloop::gather(inputs, pipeline, state, shared.stages, part);
      } else {
        Mainloop::load(inputs, pipeline, state, shared.stages, part);
      }
    }
    // The other blocks of the cluster still signal our barriers, and so do a gather's copies.
    if constexpr (kBlocks > 1 || Gathers) pipeline.producer_tail(state);
  }

  // For a warpgroup that has none of a group's last rows. Only clusters along M do this: a block on its own would
  // run ahead of those that it shares weights with in L2, which costs more than it saves.
  static __device__ void pass_stages(Pipeline& pipeline, typename Mainloop::PipelineState state, int count, int group) {
    CUTE_NO_UNROLL
    for (; count > 0; --count, ++state) {
      pipeline.consumer_wait(state);
      cutlass::arch::NamedBarrier::sync(128, 1 + group);  // one thread releases the stage for all
      pipeline.consumer_release(state);
    }
  }

  // A heavy epilogue prepares along K, if the product lets it. Teams that take turns prepare while they wait for
  // theirs.
  template <bool Heavy, class Accumulators, class Prepare>
  static __device__ void multiply(Pipeline& pipeline, typename Mainloop::PipelineState state, Turns& turns,
                                  Shared& shared, Accumulators& accumulators, Scaler& scaler, int k_count, int warp,
                                  const Prepare& prepare) {
    const int thread = 32 * warp + lane_index();
    constexpr bool kStepped = kTeams == 1 && Mainloop::kTakesSteps, kStaggers = !kGrouped && Strips::kSharedBytes == 0;
    if constexpr (Heavy && kStepped) {
      Mainloop::template multiply_in_steps<kPreparingSteps, kStaggers>(pipeline, state, shared.stages, accumulators,
                                                                       k_count, thread, prepare);
    } else {
      CUTE_UNROLL
      for (int step = 0; step < kPreparingSteps; ++step) prepare(step);
      if constexpr (kTeams > 1) turns.wait();
      // With more slices to a warp, a light epilogue gains nothing from staggering.
      if constexpr (kStepped && kStaggers && Mainloop::kWarps == 8 && Mainloop::WarpStrip::kMmaM == 1) {
        Mainloop::template multiply_in_steps<0, true>(pipeline, state, shared.stages, accumulators, k_count, thread,
                                                      prepare);
      } else if constexpr (Scaler::kByStage) {
        Mainloop::multiply(pipeline, state, shared.stages, accumulators, k_count, thread, scaler);
      } else {
        Mainloop::multiply(pipeline, state, shared.stages, accumulators, k_count, thread);
      }
      if constexpr (kTeams > 1) turns.arrive();
    }
  }

  template <class... Ports>
  static __device__ void consume(const typename Mainloop::Arguments& inputs, const Extents& extents,
                                 const Scratch& scratch, Turns& turns, Shared& shared, int warp, int team,
                                 const Ports&... ports) {
    const Scheduler& scheduler = shared.scheduler;
    Pipeline pipeline(shared.barriers, pipeline_params(), ClusterShape{}, cute::false_type{}, cute::true_type{});
    // A remainder tells the compiler its range, which saves the registers that would hold its warpgroup's offsets.
    const int team_warp = kTeams == 1 ? warp : unsigned(warp) % (4 * kTeamGroups);
    Store store(shared.buffers + warp * Store::kWarpBytes);
    typename Mainloop::PipelineState state;
    ClusterSum cluster_sum;
    RowArrival<WarpStrip, Ports...> arrival;  // of the last strip, which is made under this one's work
    wait_for_inputs();

    for (int step = 0;; ++step) {
      const Work work = Tiles::uniform_work(Tiles::work_at(scheduler, step));
      if (work.k_count == 0) break;
      const TileWork tile = Tiles::own_part(scheduler, work);
      if (kGrouped && kClusterM > 1 && kTeams == 1 && Strips::kSharedBytes == 0 &&
          uniform(tile.row + Mainloop::strip_row(warp / 4 * 4) >= tile.end)) {
        pass_stages(pipeline, state, work.k_count, warp / 4);
      } else if (step % kTeams == team) {
        WarpStrip strip = Tiles::strip_of(tile, team_warp, extents);
        const bool inside = !strip.outside();
        if (!ClusterSum::finishes(team_warp)) strip.row = strip.rows;
        using Finisher = typename Tiles::template Finisher<Ports...>;
        const Finisher finish(scheduler, work, strip, scratch, team_warp);

        // The readers are arguments so that their loads start before the mainloop does.
        [&](auto&&... readers) {
          auto accumulators = Mainloop::make_accumulators();
          Scaler scaler(inputs, tile, team_warp, work.k_begin * kClusterK + Mainloop::block_k(), int{kClusterK});
          // Warpgroups arrive in turn, so that while one waits for its fence, another keeps the tensor cores busy.
          const auto prepare_step = [&](int number) {
            if (number < 2 && number == (kTeamGroups > 1 && team_warp >= 4)) arrival.start(ports...);
            if (number == 2) arrival.finish(ports...);
            prepare(number, readers...);
          };
          multiply<Finisher::kIsHeavy>(pipeline, state, turns, shared, accumulators, scaler, work.k_count, team_warp,
                                       prepare_step);
          Mainloop::drain(pipeline, state, accumulators, work.k_count);
          auto* products = reinterpret_cast<Fragment*>(accumulators.data());
          scaler.finish(products);
          if (inside) cluster_sum(products, shared.stages, team_warp);
          Strips::arrange(products, shared.buffers + kBoxBytes, team_warp, [&](Fragment* sums) {
            if (finish(sums, store, ports..., readers...)) arrival.note(strip);
          });
        }(typename Ports::template Reader<WarpStrip>(ports, strip)...);
      }
      state.advance(work.k_count);
    }
    arrival.start(ports...);
    arrival.finish(ports...);
    store.drain();
  }
};

}  // namespace codegen::sm90
