// K and V that are stored in fp8. They are widened to Q's type on their way into shared memory, and their scales, one
// for each head, go with the softmax's scale and with the result.
#pragma once

#include <codegen/attention/scheduler.hpp>
#include <codegen/scale_array.cuh>
//
#include <cutlass/numeric_conversion.h>

namespace codegen::attention {

template <class Element, class Stored>
__device__ uint4 widen(uint2 bytes) {
  const auto wide =
      cutlass::NumericArrayConverter<Element, Stored, 8>{}(reinterpret_cast<const cutlass::Array<Stored, 8>&>(bytes));
  return reinterpret_cast<const uint4&>(wide);
}

// The scales are absent where K or V has none.
template <bool Widens>
__device__ float scale_of(const Scales& scales, const Piece& piece) {
  return Widens && scales.data ? scales.value(scales.load(scales.at(piece.batch, 0), piece.kv_head)) : 1.0f;
}

}  // namespace codegen::attention
