// Makes a team's warpgroups start their products in turn. Left alone they take the tensor cores together, and then
// leave them idle together.
#pragma once

#include <codegen/prelude.cuh>

namespace codegen::sm90 {

// For one tile, in which each warpgroup takes the same number of turns.
template <int Groups>
class GroupTurns {
 public:
  __device__ explicit GroupTurns(int thread) : group_(uniform(thread / 128)) {
    if (group_ == Groups - 1) pass(false);
  }

  __device__ void await() const {
    if constexpr (Groups > 1) asm volatile("bar.sync %0, 256;" ::"r"(kFirstBarrier + group_));
  }

  __device__ void pass(bool last) const {
    const int next = group_ == Groups - 1 ? 0 : group_ + 1;
    if (Groups > 1 && (next || !last)) asm volatile("bar.arrive %0, 256;" ::"r"(kFirstBarrier + next));
  }

 private:
  static constexpr int kFirstBarrier = 3;  // number g is shared by warpgroup g, which waits there, and the one before
  int group_;
};

}  // namespace codegen::sm90
