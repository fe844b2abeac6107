// Depthwise convolution, directly: each channel has its own filter, so there is nothing for tensor cores to share.
// A thread takes 8 channels of a few adjacent pixels. Overlapping taps are served by L1.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/functions.cuh>
#include <codegen/image.cuh>
//
#include <cutlass/numeric_conversion.h>

namespace codegen::depthwise {

constexpr int kThreads = 128, kChannels = 8, kPixels = 4;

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
struct Filter {
  const Element* data;  // [tap][channel], in rows that start on 16 bytes
  int64_t stride;
};

template <class Element>
struct Output {
  Element* data;  // [pixel][channel]
  int64_t stride;
  int lines, channels;  // a line is a row of one image
  int aligned;          // rows start on 16 bytes
};

using Sums = cutlass::Array<float, kChannels>;

template <class Element>
__device__ Sums load(const Element* data, bool inside) {
  uint4 bits[sizeof(Element) / 2];
  CUTE_UNROLL
  for (int i = 0; i < int(sizeof(bits)) / 16; ++i) bits[i] = inside ? reinterpret_cast<const uint4*>(data)[i] : uint4{};
  return cutlass::NumericArrayConverter<float, Element, kChannels>{}(
      reinterpret_cast<const cutlass::Array<Element, kChannels>&>(bits));
}

template <class Element>
__device__ void store(const Output<Element>& out, int pixel, int channel, const Sums& sums) {
  alignas(16) const auto narrow = cutlass::NumericArrayConverter<Element, float, kChannels>{}(sums);
  Element* target = out.data + pixel * out.stride + channel;
  if (out.aligned && channel + kChannels <= out.channels) {
    CUTE_UNROLL
    for (int i = 0; i < int(sizeof(narrow)) / 16; ++i) {
      reinterpret_cast<uint4*>(target)[i] = reinterpret_cast<const uint4*>(&narrow)[i];
    }
    return;
  }
  CUTE_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    if (channel + c < out.channels) target[c] = narrow[c];
  }
}

// Correct for any number of blocks.
template <class Epilogue, class Element, class Result, class... Operands>
__device__ void run(const Image<Element>& image, const Filter<Element>& filter, const Output<Result>& out,
                    const Operands&... operands) {
  wait_for_inputs();
  release_next_kernel();
  const Axis &height = image.height, &width = image.width;
  const unsigned vectors = (out.channels - 1) / kChannels + 1, runs = (width.out - 1) / kPixels + 1;
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < out.lines * runs * vectors;
       item += gridDim.x * kThreads) {
    const int channel = item % vectors * kChannels, column = item / vectors % runs * kPixels;
    const int pixel = item / vectors / runs * width.out + column, count = ::min(kPixels, width.out - column);
    const Corner at = image.corner(pixel);
    const Element* origin = image.data + image.offset(at) + channel;

    Sums sums[kPixels] = {};
    for (int row = 0; row < height.taps; ++row) {
      for (int tap = 0; tap < width.taps; ++tap) {
        const Sums weights = load(filter.data + (row * width.taps + tap) * filter.stride + channel, true);
        CUTE_UNROLL
        for (int p = 0; p < kPixels; ++p) {
          const int down = row * height.dilation, across = tap * width.dilation + p * width.stride;
          const Sums values = load(origin + image.offset({0, down, across}), image.holds(at.y + down, at.x + across));
          CUTE_UNROLL
          for (int c = 0; c < kChannels; ++c) sums[p][c] = fmaf(values[c], weights[c], sums[p][c]);
        }
      }
    }

    CUTE_UNROLL
    for (int i = 0; i < kPixels * kChannels; ++i) {
      const int p = i / kChannels, c = i % kChannels;
      const int m = pixel + ::min(p, count - 1), n = ::min(channel + c, out.channels - 1);
      sums[p][c] = Epilogue::apply(sums[p][c], operands(m, n)...);
    }
    CUTE_UNROLL
    for (int p = 0; p < kPixels; ++p) {
      if (p < count) store(out, pixel + p, channel, sums[p]);
    }
  }
}

}  // namespace codegen::depthwise
