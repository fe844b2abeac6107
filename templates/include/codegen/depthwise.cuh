// Depthwise convolution, of any geometry and without tensor cores.
// A thread takes 8 channels of a few adjacent pixels. Overlapping taps are served by L1.
#pragma once

#include <codegen/direct.cuh>

namespace codegen::depthwise {
using namespace direct;

constexpr int kThreads = 128, kPixels = 4;

template <class Element>
struct Filter {
  const Element* data;  // [tap][channel], in rows that start on 16 bytes
  int64_t stride;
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
      if (p >= count) continue;
      alignas(16) const auto narrow = cutlass::NumericArrayConverter<Result, float, kChannels>{}(sums[p]);
      store(out, pixel + p, channel, narrow);
    }
  }
}

}  // namespace codegen::depthwise
