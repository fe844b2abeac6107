// Counts the parts of a sum that have been written to scratch. A whole warp makes each call.
//
// Nobody has to clear it before a launch, which would cost a second one. A counter in use holds a 64-bit tag plus
// the count; the first part to find anything else there opens it, and the last closes it again. Read as floats
// the tag holds NaNs, and random bits pass for an open counter with a chance of 2 * parts / 2^64.
#pragma once

#include <codegen/prelude.cuh>

namespace codegen {

// What a part must finish of a sum.
enum class Duty { kNothing, kOwnShare, kAll };

class Arrivals {
 public:
  // What a counter held at one moment.
  struct State {
    uint64_t word;

    __device__ uint64_t count() const { return (word & ~kAbandoned) - kTag; }
    // Someone who was to finish a share of the sum has stopped waiting, so the last to arrive finishes it all.
    __device__ bool abandoned() const { return word & kAbandoned; }
  };

  __device__ explicit Arrivals(uint64_t* word) : word_(word) {}

  __device__ State peek() const {
    uint64_t word;
    asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(word_) : "memory");
    return {word};
  }

  // `seen` may be old: if the word has changed since, then another part has opened it.
  __device__ void open(State seen, int parts) const {
    if (lane_index() == 0 && seen.count() >= parts) swap(seen.word, kTag);
  }

  // Publishes the warp's writes and returns the state before. Closes the counter if this is the last part.
  __device__ State arrive(int parts, bool abandon) const {
    const State before = by_first_lane([&] {
      uint64_t word;
      asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
                   : "=l"(word)
                   : "l"(word_), "l"(1 + (abandon ? kAbandoned : 0))
                   : "memory");
      return word;
    });
    if (before.count() == parts - 1) close();
    return before;
  }

  // An arrival that publishes nothing. It returns how many came before.
  __device__ int count_in(int parts) const {
    const State before = by_first_lane([&] { return atomicAdd(reinterpret_cast<unsigned long long*>(word_), 1); });
    if (before.count() == parts - 1) close();
    return before.count();
  }

  // Arrives, and then waits for the rest if this part `finishes` a share. Once anyone has given up waiting, the last to
  // arrive finishes it all.
  __device__ Duty join(int parts, bool finishes, bool gave_up) const {
    State state = arrive(parts, gave_up);
    const Duty usual = finishes ? Duty::kOwnShare : Duty::kNothing;
    if (state.count() == parts - 1) return state.abandoned() || gave_up ? Duty::kAll : usual;
    if (!finishes) return Duty::kNothing;
    do {
      state = wait(parts);
      if (state.abandoned()) return Duty::kNothing;
      if (state.count() >= parts) return Duty::kOwnShare;
    } while (!abandon(state));
    return Duty::kNothing;
  }

  // An arrival in two steps, for parts that never wait for each other. This one does not wait for its result either.
  __device__ uint64_t start_arrival() const {
    uint64_t word = 0;
    __syncwarp();
    if (lane_index() == 0)
      asm volatile("atom.release.gpu.global.add.u64 %0, [%1], 1;" : "=l"(word) : "l"(word_) : "memory");
    return word;
  }

  // If so, the others' writes can now be read.
  __device__ bool was_last(uint64_t started, int parts) const {
    if (State{__shfl_sync(~0u, started, 0)}.count() != parts - 1) return false;
    by_first_lane([&] {
      asm volatile("fence.acq_rel.gpu;" ::: "memory");
      return 0;
    });
    close();
    return true;
  }

  // Those still waiting read a closed counter as complete, so it keeps its flag. With a branch in place of the
  // predicate, ptxas would keep the mainloop out of uniform registers.
  __device__ void close() const {
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; @p red.relaxed.gpu.global.and.b64 [%0], %1; }" ::"l"(word_),
                 "l"(kAbandoned), "r"(lane_index())
                 : "memory");
  }

  // Waits until `count` parts have arrived, or the counter is abandoned, or patience runs out. The wait is bounded
  // because the others may not be resident until this block has left.
  __device__ State wait(int count) const {
    CUTE_NO_UNROLL
    for (int polls = 1;; ++polls) {
      const State state = by_first_lane([&] {
        uint64_t word;
        asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(word_) : "memory");
        return word;
      });
      if (state.count() >= count || state.abandoned() || polls == kPatience) return state;
    }
  }

  // Fails if the counter no longer holds `seen`.
  __device__ bool abandon(State seen) const {
    return by_first_lane([&] { return swap(seen.word, seen.word | kAbandoned); }).word == seen.word;
  }

 private:
  static constexpr uint64_t kAbandoned = uint64_t(1) << 33;
  static constexpr uint64_t kTag = 0xFFF9'FFC5'7FDA'0000;
  static constexpr int kPatience = 512;  // round trips to L2
  static_assert((kTag & kAbandoned) == 0);

  // The warp's earlier writes come before the access, and its later reads after. No loop is left to one lane,
  // because ptxas would then treat the whole kernel as divergent and keep the mainloop out of uniform registers.
  template <class Access>
  static __device__ State by_first_lane(Access access) {
    uint64_t word = 0;
    __syncwarp();
    if (lane_index() == 0) word = access();
    __syncwarp();
    return {__shfl_sync(~0u, word, 0)};
  }

  __device__ uint64_t swap(uint64_t from, uint64_t to) const {
    return atomicCAS(reinterpret_cast<unsigned long long*>(word_), from, to);
  }

  uint64_t* word_;
};

}  // namespace codegen
