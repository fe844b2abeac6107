// The reductions of the epilogue language. Each has an identity, `combine` for two results, and a Running form that
// takes many terms, some at a time. NaN passes through all of them.
#pragma once

#include <codegen/functions.cuh>

namespace codegen::reducers {

template <class Reducer>
struct Folding {
  float value = Reducer::identity();

  template <int Count>
  __device__ void add(const float (&terms)[Count]) {
#pragma unroll
    for (const float term : terms) value = Reducer::combine(value, term);
  }
  __device__ float result() const { return value; }
};

struct Sum {
  using Running = Folding<Sum>;
  static constexpr bool kTakesBatches = false;
  static __device__ float identity() { return 0.0f; }
  static __device__ float combine(float x, float y) { return x + y; }
};

struct Max {
  using Running = Folding<Max>;
  static constexpr bool kTakesBatches = false;
  static __device__ float identity() { return -fn::infinity(); }
  static __device__ float combine(float x, float y) { return fn::max(x, y); }
};

struct Min {
  using Running = Folding<Min>;
  static constexpr bool kTakesBatches = false;
  static __device__ float identity() { return fn::infinity(); }
  static __device__ float combine(float x, float y) { return fn::min(x, y); }
};

struct Logsumexp {
  static constexpr bool kTakesBatches = true;  // since each call of `add` rescales the sum

  // The peak starts finite, so that a term of -inf adds nothing.
  struct Running {
    float peak = -3.4028234663852886e38f, sum = 0.0f;

    template <int Count>
    __device__ void add(const float (&terms)[Count]) {
      const float before = peak;
#pragma unroll
      for (const float term : terms) peak = fn::max(peak, term);
      sum *= decay(before - peak);
#pragma unroll
      for (const float term : terms) sum += decay(term - peak);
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
