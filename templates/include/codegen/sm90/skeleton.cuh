// The Hopper kernel: persistent and warp-specialised. The first warpgroup feeds a pipeline of shared-memory stages,
// with one thread unless it gathers. The other warpgroups form one team that works on each tile together, or two teams
// that take turns, so that one multiplies while the other runs its epilogue.
//
// A Kernel names the parts: Mainloop, Scheduler, Epilogue, Store and kTeams.
#pragma once

#include <codegen/functions.cuh>
#include <codegen/grouped.hpp>
#include <codegen/operands.cuh>
#include <codegen/reduction.cuh>
#include <codegen/scheduler.hpp>
#include <codegen/sm90/store.cuh>
#include <codegen/sm90/tiled_mainloop.cuh>
//
#include <cutlass/arch/reg_reconfig.h>

namespace codegen::sm90 {

template <class Kernel>
class Skeleton {
  using Mainloop = typename Kernel::Mainloop;
  using Scheduler = typename Kernel::Scheduler;
  using Epilogue = typename Kernel::Epilogue;
  using Store = typename Kernel::Store;
  using Pipeline = typename Mainloop::Pipeline;
  using Turns = cutlass::OrderedSequenceBarrier<1, 2>;

  static constexpr int kTeams = Kernel::kTeams, kTeamGroups = Mainloop::kWarps / 4;
  static constexpr int kTeamThreads = 128 * kTeamGroups, kConsumerGroups = kTeams * kTeamGroups;
  static constexpr int kClusterM = Mainloop::kClusterM, kClusterN = Mainloop::kClusterN;
  // Clusters are launched as one row, so that each stage is released to every block. Were it only released along
  // rows and columns, a block at the edge that awaits no data could run a lap ahead and free a stage still in use.
  static constexpr int kBlocks = kClusterM * kClusterN;
  using ClusterShape = cute::Shape<cute::Int<kBlocks>, cute::_1, cute::_1>;
  static constexpr int kSums = Mainloop::kSums, kTileColumns = Mainloop::kTileN / kSums;
  static constexpr bool kGrouped = Scheduler::kGrouped;
  using PlainStrip = typename Mainloop::WarpStrip;
  using WarpStrip = cute::conditional_t<kGrouped, GroupStrip<PlainStrip>, PlainStrip>;

  // A swizzle is a function of the address, and repeats every 1024 bytes or fewer.
  struct Shared {
    char boxes[4 * kConsumerGroups][Store::kWarpBytes];
    typename Mainloop::Storage stages;
    typename Pipeline::SharedStorage barriers;
    typename Turns::SharedStorage turns;
    // Read from the parameters, the reciprocals of its divisors would be hoisted into registers for the whole kernel.
    union {
      alignas(16) Scheduler scheduler;
      char room_for_any_scheduler[48];
    };
  };
  static_assert(sizeof(Shared::boxes) % 1024 == 0);

 public:
  static constexpr int kThreads = 128 * (1 + kConsumerGroups);
  static constexpr int kSharedBytes = sizeof(Shared);

  // The host divides the work and encodes the tensor maps by these numbers, so an edit must not change them.
  static constexpr bool is_launched_as(const int (&tile)[3], const int (&cluster)[2], const int (&boxes)[5]) {
    using A = typename Kernel::A;
    using B = typename Kernel::B;
    return tile[0] == Mainloop::kTileM && tile[1] == Mainloop::kTileN && tile[2] == Mainloop::kTileK &&
           cluster[0] == kClusterM && cluster[1] == kClusterN && boxes[0] == A::kInner && boxes[1] == A::kOuter &&
           boxes[2] == B::kInner && boxes[3] == B::kOuter && boxes[4] == Store::kColumns;
  }

  template <class... Operands>
  static __device__ void run(const typename Mainloop::Arguments& inputs, const typename Store::Arguments& output,
                             const Scheduler& scheduler, const Scratch& scratch, const Operands&... operands) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = cutlass::canonical_warp_idx_sync();
    if (threadIdx.x == 64) shared.scheduler = scheduler;
    if (threadIdx.x == 32) {
      inputs.prefetch();
      if (output.mapped) cute::prefetch_tma_descriptor(output.map);
    }

    auto params = pipeline_params();
    if constexpr (Mainloop::kMayGather) params.num_producers += inputs.gathers() ? 128 : 0;
    Pipeline::init_barriers(shared.barriers, params, ClusterShape{});
    const int team = kTeams == 1 ? 0 : warp >= 4 + 4 * kTeamGroups;
    Turns turns(shared.turns, {uint32_t(team), kTeamThreads});
    if constexpr (kBlocks > 1) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
    __syncthreads();
    release_next_kernel();

    if (warp < 4) {
      if constexpr (kConsumerGroups > 1) cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
      if constexpr (Mainloop::kMayGather) {
        if (inputs.gathers()) return produce<true>(inputs, shared);
      }
      if (warp == 0 && cute::elect_one_sync()) produce<false>(inputs, shared);
    } else {
      if constexpr (kConsumerGroups > 1) cutlass::arch::warpgroup_reg_alloc<Kernel::kConsumerRegisters>();
      consume(output, scratch, turns, shared, warp - 4, team, operands...);
    }
  }

 private:
  // There is no leader, because the mainloop announces its own bytes, which vary at the edges.
  static __device__ typename Pipeline::Params pipeline_params() {
    typename Pipeline::Params params;
    params.role = Pipeline::ThreadCategory::ProducerConsumer;
    params.num_consumers = kTeamThreads;
    return params;
  }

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

  static __device__ WarpStrip strip_of(const TileWork& tile, int row, int column,
                                       const typename Store::Arguments& output) {
    if constexpr (kGrouped) {
      return {{::max(tile.batch, 0), tile.row + row, tile.column + column, tile.end, output.columns}, output.order};
    } else {
      return {tile.batch, tile.row + row, tile.column + column, output.rows, output.columns};
    }
  }

  template <bool Gathers>
  static __device__ void produce(const typename Mainloop::Arguments& inputs, Shared& shared) {
    const Scheduler& scheduler = shared.scheduler;
    Pipeline pipeline(shared.barriers, pipeline_params(), ClusterShape{}, cute::false_type{}, cute::false_type{});
    auto state = cutlass::make_producer_start_state<Pipeline>();
    if constexpr (kGrouped) wait_for_inputs();  // its schedule is one
    for (int step = 0;; ++step) {
      const Work work = work_at(scheduler, step);
      if (work.k_count == 0) break;
      TileWork part = own_part(scheduler, work);
      if constexpr (kGrouped) part.batch = ::max(part.batch, 0);
      if (step == 0) wait_for_inputs();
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

  template <class... Operands>
  static __device__ void consume(const typename Store::Arguments& output, const Scratch& scratch, Turns& turns,
                                 Shared& shared, int warp, int team, const Operands&... operands) {
    const Scheduler& scheduler = shared.scheduler;
    Pipeline pipeline(shared.barriers, pipeline_params(), ClusterShape{}, cute::false_type{}, cute::true_type{});
    const int team_warp = warp - team * 4 * kTeamGroups;
    const int warp_row = Mainloop::strip_row(team_warp), warp_column = Mainloop::strip_column(team_warp);
    Store store(output, shared.boxes[warp]);
    typename Mainloop::PipelineState state;
    wait_for_inputs();

    for (int step = 0;; ++step) {
      const Work work = uniform_work(work_at(scheduler, step));
      if (work.k_count == 0) break;
      const TileWork tile = own_part(scheduler, work);
      if (kGrouped && kClusterM > 1 && kTeams == 1 &&
          uniform(tile.row + Mainloop::strip_row(warp / 4 * 4) >= tile.end)) {
        pass_stages(pipeline, state, work.k_count, warp / 4);
      } else if (step % kTeams == team) {
        const WarpStrip strip = strip_of(tile, warp_row, warp_column, output);

        const bool shared_strip = Scheduler::kSharesTiles && work.part >= 0 && !strip.outside();
        Reduction<WarpStrip, kSums, kBlocks * 4 * kTeamGroups, Kernel::kConsumerRegisters, Mainloop::kIntegerSums>
            reduction(scratch, blockIdx.x % kBlocks * 4 * kTeamGroups + team_warp);
        if constexpr (Scheduler::kSharesTiles) {
          if (shared_strip) reduction.prepare(scheduler.shared_index(work.tile));
        }

        // The readers are arguments so that their loads start before the mainloop does.
        [&](auto&&... readers) {
          auto accumulators = Mainloop::make_accumulators();
          if constexpr (kTeams > 1) turns.wait();
          Mainloop::multiply(pipeline, state, shared.stages, accumulators, work.k_count, 32 * team_warp + lane_index());
          if constexpr (kTeams > 1) turns.arrive();
          Mainloop::drain(pipeline, state, accumulators, work.k_count);

          auto* sums = reinterpret_cast<Fragment*>(accumulators.data());
          if constexpr (Scheduler::kSharesTiles) {
            const auto finish = [&](const auto& one, const Fragment* sum) {
              using One = cute::remove_cvref_t<decltype(one)>;
              return apply_epilogue<Epilogue, kSums>(sum, 1,
                                                     typename Operands::template Reader<One>(operands, one)(0)...);
            };
            if (shared_strip) {
              const SharedTile parts = scheduler.shared_tile(work.tile);
              if (!reduction.collect(parts, work.part, sums)) {
                return reduction.contribute(parts, work.part, sums, strip, finish, store);
              }
            }
          }
          if (strip.outside()) return;
          store.write(strip, [&](int fragment) {
            constexpr int kWidth = WarpStrip::kBandFragments;
            const Fragment* sum = sums + fragment / kWidth * kWidth * kSums + fragment % kWidth;
            const Fragment result = apply_epilogue<Epilogue, kSums>(sum, kWidth, readers(fragment)...);
            return kGrouped && tile.batch < 0 ? Fragment{} : result;
          });
        }(typename Operands::template Reader<WarpStrip>(operands, strip)...);
      }
      state.advance(work.k_count);
    }
    store.drain();
  }
};

}  // namespace codegen::sm90
