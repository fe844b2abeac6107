// The online softmax, in base 2. The four lanes of a quad share each row.
#pragma once

#include <codegen/prelude.cuh>

namespace codegen::attention {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xFF800000); }

__device__ __forceinline__ float power2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// What to subtract from a row's exponents. One that has seen no key has none but -inf, which must not meet itself.
__device__ __forceinline__ float offset_for(float peak) { return peak == minus_infinity() ? 0.0f : peak; }

// What a row of weights comes to.
struct Total {
  float peak, sum;  // the sum is of 2^(exponent - peak)

  __device__ float normalizer() const { return sum == 0.0f ? 0.0f : __fdividef(1.0f, sum); }
  __device__ float log2_sum() const { return peak + __log2f(sum); }
};

// What brings a warp's earlier sums to its rows' new peaks.
template <int Rows>
struct Rescaling {
  bool needed;
  float multipliers[Rows];
};

template <int Rows>
class Softmax {
 public:
  __device__ Softmax() {
    CUTE_UNROLL
    for (Total& row : rows_) row = {minus_infinity(), 0.0f};
  }

  // Gives a row one more exponent, which has no value. Each lane of the quad counts a quarter of its weight. The peak
  // starts well below it, so that the first block sets the peak, and not a later one that would have sums to rescale.
  __device__ void start_with(int r, float exponent) { rows_[r] = {exponent - 16.0f, 0.25f * (1 << 16)}; }

  // Turns a block's scores into weights, 2^(scale * score - peak). The scale is positive.
  // A thread's rows from `live` on have no query, and get weights of 0.
  template <class Scores>
  __device__ Rescaling<Rows> weigh(Scores& scores, float scale, int live = Rows) {
    const auto larger = [](float x, float y) { return fmaxf(x, y); };
    Rescaling<Rows> rescaling{};
    float peaks[Rows];
    CUTE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      rescaling.multipliers[r] = 1.0f;
      peaks[r] = r == 0 || r < live ? scale * over_thread(scores, r, larger) : minus_infinity();
      rescaling.needed |= peaks[r] > rows_[r].peak + kHeadroom;
    }
    rescaling.needed = __any_sync(~0u, rescaling.needed);
    if (__builtin_expect(rescaling.needed, false)) {
      CUTE_UNROLL
      for (int r = 0; r < Rows; ++r) rescaling.multipliers[r] = raise(rows_[r], over_quad(peaks[r], larger));
    }
    CUTE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      if (r > 0 && r >= live) {  // were they left as they are, ptxas would serialise the products
        scores.change_row(r, [](float, int) { return 0.0f; });
        continue;
      }
      const float offset = offset_for(rows_[r].peak);
      scores.change_row(r, [&](float score, int) { return power2(fmaf(score, scale, -offset)); });
      rows_[r].sum = fmaf(rows_[r].sum, rescaling.multipliers[r], over_thread(scores, r, add));
    }
    return rescaling;
  }

  // Each lane has summed only its own columns until now.
  __device__ Total total(int r) const { return {rows_[r].peak, over_quad(rows_[r].sum, add)}; }

 private:
  // A peak is raised only when an exponent passes it by this much, so most blocks rescale nothing.
  static constexpr float kHeadroom = 4.0f;

  // Each row decides for itself, so its bits do not depend on its neighbours.
  static __device__ float raise(Total& row, float peak) {
    if (!(peak > row.peak + kHeadroom)) return 1.0f;
    const float multiplier = power2(row.peak - peak);
    row.peak = peak;
    return multiplier;
  }

  static __device__ float add(float x, float y) { return x + y; }

  // In two chains, so that an instruction does not wait for the one before.
  template <class Scores, class Combine>
  static __device__ float over_thread(Scores& scores, int r, Combine combine) {
    float chains[2] = {scores(r, 0), scores(r, 1)};
    CUTE_UNROLL
    for (int c = 2; c < Scores::kPerRow; ++c) chains[c % 2] = combine(chains[c % 2], scores(r, c));
    return combine(chains[0], chains[1]);
  }

  template <class Combine>
  static __device__ float over_quad(float x, Combine combine) {
    x = combine(x, __shfl_xor_sync(~0u, x, 1));
    return combine(x, __shfl_xor_sync(~0u, x, 2));
  }

  Total rows_[Rows];
};

}  // namespace codegen::attention
