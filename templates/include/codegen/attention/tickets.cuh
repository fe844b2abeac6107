// Hands pieces to whichever block is free next, or short and even ones to the blocks in turn. A whole warp makes each
// call.
#pragma once

#include <codegen/arrivals.cuh>
#include <codegen/attention/scheduler.hpp>

namespace codegen::attention {

struct Schedule {
  Problem problem;
  Division division;
  uint64_t* tickets;
  int in_turn;  // drawing a ticket would take about as long as its piece
};

struct Warp {
  static constexpr int kCount = 32;

  static __device__ int index() { return lane_index(); }
  static __device__ int first_with(bool condition) { return __ffs(__ballot_sync(~0u, condition)) - 1; }
  static __device__ float divide(float x, float y) { return __fdividef(x, y); }  // needs no subroutine

  template <class T>
  static __device__ T from(int lane, T value) {
    return __shfl_sync(~0u, value, lane);
  }

  template <class T>
  static __device__ T running_sum(T value) {
    CUTE_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const T before = __shfl_up_sync(~0u, value, distance);
      if (lane_index() >= distance) value += before;
    }
    return value;
  }
};

// A block starts on the ticket of its own number, and draws one more after each, so there are `tickets` draws in all.
__device__ __forceinline__ int draw_ticket(uint64_t* word, int tickets, bool first_draw) {
  if (tickets <= gridDim.x) return tickets;
  const Arrivals counter(word);
  if (first_draw) counter.open(counter.peek(), tickets);
  return gridDim.x + counter.count_in(tickets);
}

// The ticket that follows a block's `last`.
__device__ __forceinline__ int next_ticket(const Schedule& schedule, int tickets, int last) {
  return schedule.in_turn ? last + gridDim.x : draw_ticket(schedule.tickets, tickets, last == blockIdx.x);
}

}  // namespace codegen::attention
