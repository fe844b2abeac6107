// Makes a team's warpgroups start their products one after another. Left alone they would all wait for the same stage,
// share the tensor cores, and then all leave them idle while they work on their registers.
#pragma once

#include <codegen/prelude.cuh>
//
#include <cutlass/arch/barrier.h>

namespace codegen::sm90 {

// Lasts for one tile, in which every warpgroup takes the same number of turns.
template <int Groups>
class Relay {
 public:
  __device__ explicit Relay(int group) : group_(group) {
    if (last()) wake(0);
  }

  // Also a barrier for the warpgroup's own threads.
  __device__ void take() const { cutlass::arch::NamedBarrier::sync(Groups > 1 ? 256 : 128, group_); }

  __device__ void pass(bool more) const {
    if (more || !last()) wake(last() ? 0 : group_ + 1);
  }

 private:
  __device__ bool last() const { return group_ == Groups - 1; }

  static __device__ void wake(int group) {
    if constexpr (Groups > 1) cutlass::arch::NamedBarrier::arrive(256, group);
  }

  int group_;
};

}  // namespace codegen::sm90
