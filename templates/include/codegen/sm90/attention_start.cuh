// How each of Hopper's attention kernels starts, and the parts that they are all made of.
#pragma once

#include <codegen/attention/dropout.cuh>
#include <codegen/attention/mask.cuh>
#include <codegen/attention/output.cuh>
#include <codegen/attention/scores.cuh>
#include <codegen/dependency.cuh>
#include <codegen/functions.cuh>
#include <codegen/sm90/piece_queue.cuh>

namespace codegen::sm90 {

// Three warps each set up one thing while the last kernel ends. On return, the inputs are ready.
template <class Shared, class Inputs>
__device__ Shared& start_attention(const Inputs& in, const attention::Schedule& schedule, int warp) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 5 * 32) {
    shared.init_barriers();
    cutlass::arch::fence_barrier_init();
  }
  if (threadIdx.x == 6 * 32) {
    cute::prefetch_tma_descriptor(in.q.block);
    cute::prefetch_tma_descriptor(in.pages.table.data ? in.k.run : in.k.block);
    cute::prefetch_tma_descriptor(in.pages.table.data ? in.v.run : in.v.block);
  }
  if (warp == 0) shared.pieces.find_first(schedule);
  __syncthreads();
  release_next_kernel();
  wait_for_inputs();
  return shared;
}

}  // namespace codegen::sm90
