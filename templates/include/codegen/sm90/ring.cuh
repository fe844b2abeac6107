// The barriers of a ring of buffers inside one block. One thread fills a buffer, and whole warps read it.
#pragma once

#include <codegen/prelude.cuh>
//
#include <cutlass/pipeline/sm90_pipeline.hpp>

namespace codegen::sm90 {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// A buffer that is to be filled next. Beside busy tensor cores, a loader takes up to a microsecond to work out what to
// load. So it does that first, and only then waits for the buffer. It may wait more than once.
struct Claim {
  const Barrier& empty;
  int phase;
  Barrier& full;

  // Returns the barrier to arrive on once the buffer is filled.
  __device__ Barrier& acquire() const {
    empty.wait(phase);
    return full;
  }

  // A whole warp acquires it. This is true in one lane, which has announced the bytes that TMA will bring.
  __device__ bool leads_copy(int bytes) const {
    acquire();
    const bool leads = cute::elect_one_sync();
    if (leads) full.arrive_and_expect_tx(bytes);
    return leads;
  }
};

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

  __device__ Claim claim(State state) { return {empty_[state.index()], int(state.phase() ^ 1), full_[state.index()]}; }

  __device__ Barrier& acquire(State state) { return claim(state).acquire(); }

  __device__ void wait(State state) const { full_[state.index()].wait(state.phase()); }

  __device__ void release(State state) const {
    if (EveryLane || cute::elect_one_sync()) empty_[state.index()].arrive();
  }

 private:
  static constexpr int kLanes = EveryLane ? 32 : 1;
  Barrier full_[Stages], empty_[Stages];
};

}  // namespace codegen::sm90
