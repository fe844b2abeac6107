// How a product keeps its sums accurate.
#pragma once

#include <codegen/prelude.cuh>
//
#include <cutlass/numeric_conversion.h>

namespace codegen {

// What tensor cores ignore of `bits`: all but the top 19. It has their sign, and is zero only if they are, so that an
// infinity in the other operand gives the same in all three products. An infinity's own remainder is infinite.
__device__ __forceinline__ uint32_t remainder_of(uint32_t bits) {
  const float x = __uint_as_float(bits), magnitude = fabsf(x);
  const float rest = fmaxf(magnitude - __uint_as_float(bits & 0x7FFFE000), magnitude * 0x1p-40f);
#if __CUDA_ARCH__ >= 900  // before that, rounding to even takes many instructions
  constexpr auto kRound = cutlass::FloatRoundStyle::round_to_nearest;
#else
  constexpr auto kRound = cutlass::FloatRoundStyle::round_half_ulp_truncate;
#endif
  return cutlass::NumericConverter<tfloat32_t, float, kRound>{}(copysignf(rest, x)).raw();
}

enum class Summing {
  kPlain,
  kPromoted,  // tensor cores truncate as they add, so each stage is summed on its own, and then added in fp32
  kSplit,     // promoted too; each operand is a tf32 part and a remainder, and three products give fp32's accuracy
};

}  // namespace codegen
