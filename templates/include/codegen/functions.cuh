// The functions of the epilogue language, in fp32. A NaN argument gives NaN, as it does in NumPy and torch.
#pragma once

namespace codegen::fn {

namespace detail {

constexpr float kLog2E = 1.4426950408889634f;

// 1 / (1 + 2^x) in two special-function instructions. Unlike a tanh, it stays accurate in the tail.
__device__ __forceinline__ float logistic2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  x += 1.0f;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The argument of GELU's tanh, times `scale`.
__device__ __forceinline__ float gelu_cubic(float x, float scale) {
  constexpr float kLinear = 0.7978845608028654f, kCubic = kLinear * 0.044715f;
  return x * fmaf(x * x, scale * kCubic, scale * kLinear);
}

// x as a fraction of a half turn, from -1 to 1. sinf's own reduction is a long subroutine that uses local memory.
__device__ __forceinline__ float half_turns(float x) {
  constexpr float kHigh = 0.15915494f, kLow = 6.4206382e-09f;  // 1 / (2 pi)
  const float whole = rintf(x * kHigh);
  return 2.0f * fmaf(x, kLow, fmaf(x, kHigh, -whole));
}

}  // namespace detail

__device__ __forceinline__ float infinity() { return __uint_as_float(0x7F800000); }

__device__ __forceinline__ float max(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ __forceinline__ float min(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ __forceinline__ float clamp(float x, float low, float high) { return min(max(x, low), high); }
__device__ __forceinline__ float where(float condition, float x, float y) { return condition != 0.0f ? x : y; }

__device__ __forceinline__ float abs(float x) { return fabsf(x); }
__device__ __forceinline__ float exp(float x) { return expf(x); }
__device__ __forceinline__ float log(float x) { return logf(x); }
__device__ __forceinline__ float pow(float x, float y) { return y == 2.0f ? x * x : powf(x, y); }
__device__ __forceinline__ float tanh(float x) { return tanhf(x); }
__device__ __forceinline__ float rsqrt(float x) { return rsqrtf(x); }
__device__ __forceinline__ float exp2(float x) { return exp2f(x); }
__device__ __forceinline__ float erf(float x) { return erff(x); }
__device__ __forceinline__ float sin(float x) { return sinpif(detail::half_turns(x)); }
__device__ __forceinline__ float cos(float x) { return cospif(detail::half_turns(x)); }
__device__ __forceinline__ float round(float x) { return rintf(x); }
__device__ __forceinline__ float floor(float x) { return floorf(x); }
__device__ __forceinline__ float softplus(float x) { return max(x, 0.0f) + log1pf(expf(-fabsf(x))); }

// x as an output of that type holds it. Converting a pair spares the special-function unit. CUDA's own intrinsics
// for that take more instructions.
__device__ __forceinline__ float round_bf16(float x) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(x));
  return __uint_as_float(pair);
}

__device__ __forceinline__ float round_fp16(float x) {
  asm("{ .reg .b32 pair; .reg .b16 low, high; cvt.rn.f16x2.f32 pair, %0, %0; mov.b32 {low, high}, pair;"
      " cvt.f32.f16 %0, low; }"
      : "+f"(x));
  return x;
}

// For a comparison with m or n, which then takes one instruction and not two.
__device__ __forceinline__ int saturated(long long x) { return x < -1 ? -1 : x > 0x7FFFFFFF ? 0x7FFFFFFF : int(x); }

// Python's // and %, for a positive y.
__device__ __forceinline__ long long quotient(long long x, unsigned long long y) { return x < 0 ? ~(~x / y) : x / y; }
__device__ __forceinline__ long long remainder(long long x, unsigned long long y) {
  return x < 0 ? y - 1 - ~x % y : x % y;
}

// IEEE division and square root call a subroutine, which costs registers; these are within 2 ulp.
__device__ __forceinline__ float divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ __forceinline__ float sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float relu(float x) { return max(x, 0.0f); }
__device__ __forceinline__ float relu6(float x) { return clamp(x, 0.0f, 6.0f); }
__device__ __forceinline__ float leaky_relu(float x, float slope) { return x > 0.0f ? x : x * slope; }
__device__ __forceinline__ float hardswish(float x) { return x * relu6(x + 3.0f) * (1.0f / 6.0f); }
__device__ __forceinline__ float sigmoid(float x) { return detail::logistic2(-detail::kLog2E * x); }
__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }

// The normal distribution's tail beyond |x| is 2 to a polynomial, within 1e-7. That takes half of erff's instructions.
__device__ __forceinline__ float normal_cdf(float x) {
  constexpr float kTerms[] = {1.38539817e-05f, -6.62329185e-05f, -0.000414691254f, 0.0073993369f,
                              -0.0527024157f,  -0.459151328f,    -1.15111017f,     -1.0f};
  float tail = -7.4414254e-07f;
#pragma unroll
  for (const float term : kTerms) tail = fmaf(tail, fabsf(x), term);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return x > 0.0f ? 1.0f - tail : tail;
}

__device__ __forceinline__ float gelu(float x) { return x * normal_cdf(x); }

__device__ __forceinline__ float gelu_tanh(float x) {
  return x * detail::logistic2(detail::gelu_cubic(x, -2.0f * detail::kLog2E));
}

// One special-function instruction instead of two, and within |x| / 4096. It is emitted only where the
// result goes straight to a 16-bit output.
__device__ __forceinline__ float gelu_tanh_16bit(float x) {
  float t = detail::gelu_cubic(x, 1.0f);
  asm("tanh.approx.f32 %0, %0;" : "+f"(t));
  return fmaf(0.5f * x, t, 0.5f * x);
}

// BLAS's rule for beta * C: a zero scale gives zero whatever C holds.
__device__ __forceinline__ float scaled(float scale, float x) { return scale == 0.0f ? 0.0f : scale * x; }

}  // namespace codegen::fn
