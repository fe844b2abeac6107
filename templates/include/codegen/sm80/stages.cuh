// The pipeline of the products that have a loop of their own.
#pragma once

#include <codegen/sm80/operand.cuh>
#include <codegen/sm80/slabs.cuh>
//
#include <cutlass/transform/pitch_linear_thread_map.h>

namespace codegen::sm80 {

// Rows of Depth elements, which the threads copy 16 bytes at a time.
template <class Element, int Rows, int Depth, int Threads>
struct StagedRows : Slabs<Rows, Depth * sizeof(Element) / 2> {
  using ThreadMap = cutlass::transform::PitchLinearStripminedThreadMap<cutlass::PitchLinearShape<Depth, Rows>, Threads,
                                                                       16 / sizeof(Element)>;

  template <bool Exact, class Cursor>
  __device__ void load(Cursor& cursor) {
    using Own = Accesses<ThreadMap>;
    const Place first = Own::first();
    CUTE_UNROLL
    for (int i = 0; i < Own::kCount; ++i) {
      cursor.template copy<Exact>(this->at(first.position + Own::from_first(i).position, first.k * sizeof(Element) / 2),
                                  i);
    }
    cursor.retreat();
  }
};

// Goes along K backwards, with `load(stage, iteration, exact)` and `multiply(stage)`. The whole block calls this, and
// has finished with the stages on return.
template <class Stage, int Stages, class Sums, class Load, class Multiply>
__device__ void run_stages(Stage (&stages)[Stages], const TileWork& work, Sums& sums, Load load, Multiply multiply) {
  int next = last_iteration(work);
  const auto start = [&](Stage& stage, auto exact) {
    if (next >= work.k_begin) load(stage, next, exact);
    --next;
    cp_async_fence();
  };

  CUTE_NO_UNROLL
  for (int stage = 0; stage < Stages - 1; ++stage) start(stages[stage], cute::true_type{});
  CUTE_UNROLL
  for (auto& slice : sums) {
    CUTE_UNROLL
    for (Fragment& fragment : slice) fragment = {};
  }
  CUTE_NO_UNROLL
  for (int stage = 0; next + Stages > work.k_begin; stage = stage + 1 == Stages ? 0 : stage + 1) {
    cp_async_wait<Stages - 2>();
    __syncthreads();
    start(stages[stage ? stage - 1 : Stages - 1], cute::false_type{});
    multiply(stages[stage]);
  }
  __syncthreads();
}

}  // namespace codegen::sm80
