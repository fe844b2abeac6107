// The reductions of the epilogue language. Each has an identity, `combine` for two results, and a Running form that
// takes many terms. NaN passes through all of them.
#pragma once

#include <codegen/functions.cuh>

namespace codegen::reducers {

template <class Reducer>
struct Folding {
  float value = Reducer::identity();

  __device__ void add(float term) { value = Reducer::combine(value, term); }
  __device__ float result() const { return value; }
};

struct Sum {
  using Running = Folding<Sum>;
  static __device__ float identity() { return 0.0f; }
  static __device__ float combine(float x, float y) { return x + y; }
};

struct Max {
  using Running = Folding<Max>;
  static __device__ float identity() { return -fn::infinity(); }
  static __device__ float combine(float x, float y) { return fn::max(x, y); }
};

struct Min {
  using Running = Folding<Min>;
  static __device__ float identity() { return fn::infinity(); }
  static __device__ float combine(float x, float y) { return fn::min(x, y); }
};

struct Logsumexp {
  // One exponential for each term, which scales either the term or the sum. The peak starts finite, so that a term of
  // -inf adds nothing.
  struct Running {
    float peak = -3.4028234663852886e38f, sum = 0.0f;

    __device__ void add(float term) {
      const float above = term - peak, factor = decay(above);
      sum = above > 0.0f ? fmaf(sum, factor, 1.0f) : sum + factor;
      peak = fn::max(peak, term);
    }
    __device__ float result() const { return peak == fn::infinity() ? peak : peak + __logf(sum); }
  };

  static __device__ float identity() { return -fn::infinity(); }
  static __device__ float combine(float x, float y) {
    const float peak = fn::max(x, y);
    return fabsf(peak) == fn::infinity() ? peak : peak + log1pf(decay(x - y));
  }

 private:
  // e^-|x|
  static __device__ float decay(float x) {
    x = fabsf(x) * -fn::detail::kLog2E;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

// Over each Lanes adjacent lanes, which all get the same bits.
template <class Reducer, int Lanes>
__device__ float across_lanes(float value) {
#pragma unroll
  for (int bit = 1; bit < Lanes; bit *= 2) value = Reducer::combine(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

}  // namespace codegen::reducers
