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

// The scales are absent where an array of fp8 has none.
template <bool Narrow>
__device__ float scale_at(const Scales& scales, int batch, int head) {
  return Narrow && scales.data ? scales.read(batch, head) : 1.0f;
}

// Of K or V.
template <bool Narrow>
__device__ float scale_of(const Scales& scales, const Piece& piece) {
  return scale_at<Narrow>(scales, piece.batch, piece.kv_head);
}

}  // namespace codegen::attention
