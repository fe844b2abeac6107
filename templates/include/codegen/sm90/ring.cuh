// The barriers of a ring of buffers inside one block. One thread fills a buffer, and whole warps read it.
#pragma once

#include <codegen/prelude.cuh>
//
#include <cutlass/pipeline/sm90_pipeline.hpp>

namespace codegen::sm90 {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// With EveryLane, a whole warp fills it, and each lane arrives for its own accesses, as racecheck wants for ordinary
// ones.
template <int Stages, bool EveryLane = false>
class Ring {
 public:
  using State = cutlass::PipelineState<Stages>;  // both sides start from State{}

  __device__ void init(int reading_warps, int filling_warps = 1) {
    CUTE_UNROLL
    for (int stage = 0; stage < Stages; ++stage) {
      full_[stage].init(kLanes * filling_warps);
      empty_[stage].init(kLanes * reading_warps);
    }
  }

  // Returns the barrier to arrive on once the buffer is filled.
  __device__ Barrier& acquire(State state) {
    empty_[state.index()].wait(state.phase() ^ 1);
    return full_[state.index()];
  }

  __device__ void wait(State state) const { full_[state.index()].wait(state.phase()); }

  __device__ void release(State state) const {
    if (EveryLane || cute::elect_one_sync()) empty_[state.index()].arrive();
  }

 private:
  static constexpr int kLanes = EveryLane ? 32 : 1;
  Barrier full_[Stages], empty_[Stages];
};

}  // namespace codegen::sm90
