// The operands and the output of a direct convolution, whose epilogue takes one element at a time.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/functions.cuh>
#include <codegen/image.cuh>
//
#include <cutlass/numeric_conversion.h>

namespace codegen::direct {

constexpr int kChannels = 8;  // that are loaded or stored at once

// An epilogue's operands, as functions of the pixel and the channel.
struct Scalar {
  float value;
  __device__ float operator()(int, int) const { return value; }
};

template <class Element, bool ByPixel, bool ByChannel>
struct Operand {
  const Element* data;
  int64_t stride;  // between pixels, unless there are only channels
  bool needed = true;

  __device__ float operator()(int pixel, int channel) const {
    return needed ? float(data[(ByPixel ? pixel : channel) * stride + (ByPixel && ByChannel ? channel : 0)]) : 0.0f;
  }
};

template <class Element>
struct Output {
  Element* data;  // [pixel][channel]
  int64_t stride;
  int lines, channels;  // a line is a row of one image
  int aligned;          // rows start on 16 bytes
};

template <class Element>
using Vector = cutlass::Array<Element, kChannels>;

// `values` starts on 16 bytes.
template <class Element>
__device__ void store(const Output<Element>& out, int pixel, int channel, const Vector<Element>& values) {
  Element* target = out.data + pixel * out.stride + channel;
  if (out.aligned && channel + kChannels <= out.channels) {
    CUTE_UNROLL
    for (int i = 0; i < int(sizeof(values)) / 16; ++i) {
      reinterpret_cast<uint4*>(target)[i] = reinterpret_cast<const uint4*>(&values)[i];
    }
    return;
  }
  CUTE_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    if (channel + c < out.channels) target[c] = values[c];
  }
}

}  // namespace codegen::direct
