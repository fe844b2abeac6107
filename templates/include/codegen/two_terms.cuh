// A number as the sum of two bf16, which keeps 17 of its bits in a form that tensor cores can multiply.
#pragma once

#include <codegen/prelude.cuh>
//
#include <cutlass/numeric_conversion.h>

namespace codegen {

struct TwoTerms {
  uint32_t word;  // the larger term is its upper half

  static __device__ TwoTerms of(float x) { return rounded(x, x - rounded(x, 0.0f).value()); }

  __device__ float value() const { return __uint_as_float(word & 0xFFFF0000) + __uint_as_float(word << 16); }

  // One of the terms, in both halves of a word.
  __device__ uint32_t twice(bool larger) const { return __byte_perm(word, 0, larger ? 0x3232 : 0x1010); }

 private:
  static __device__ TwoTerms rounded(float larger, float smaller) {
    const auto pair = cutlass::NumericArrayConverter<bfloat16_t, float, 2>{}({smaller, larger});
    return {reinterpret_cast<const uint32_t&>(pair)};
  }
};

}  // namespace codegen
