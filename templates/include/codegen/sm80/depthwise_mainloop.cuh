// A depthwise convolution that leaves its sums in strips, for an epilogue that needs more than one element at a time.
// It serves every architecture, Hopper too.
#pragma once

#include <codegen/depthwise.cuh>
#include <codegen/sm80/warps.cuh>
#include <codegen/tiles.cuh>

namespace codegen::sm80 {

template <class TileShape, class WarpLayout, class Element>
struct DepthwiseMainloop : Warps<TileShape, WarpLayout, 1> {
  using Base = typename DepthwiseMainloop::Warps;
  static constexpr bool kIntegerSums = false;
  static_assert(Base::kRows == 16);

  struct Storage {};
  struct Arguments {
    Image<Element> image;
    depthwise::Filter<Element> filter;
    int m, n;
  };

  // To load 16 bytes at a time, each lane of a quad sums a whole fragment's 8 channels, for its two pixels.
  static __device__ void run(const Arguments& in, const TileWork& work, Storage&, typename Base::Sums& sums) {
    __syncthreads();  // the skeleton reads its notes of the tile after this
    const Axis &height = in.image.height, &width = in.image.width;
    const int pixel = work.row + Base::strip_row(threadIdx.x / 32) + fragment_row();
    const Corner corners[] = {in.image.corner(::min(pixel, in.m - 1)), in.image.corner(::min(pixel + 8, in.m - 1))};
    CUTE_UNROLL
    for (int first = 0; first < Base::WarpStrip::kMmaN; first += 4) {
      const int channel = work.column + 8 * (first + lane_index() % 4);
      depthwise::Sums own[2] = {};
      for (int row = 0; row < height.taps && channel < in.n; ++row) {
        for (int tap = 0; tap < width.taps; ++tap) {
          const auto weights =
              depthwise::load(in.filter.data + (row * width.taps + tap) * in.filter.stride + channel, true);
          CUTE_UNROLL
          for (int half = 0; half < 2; ++half) {
            const Corner at{corners[half].image, corners[half].y + row * height.dilation,
                            corners[half].x + tap * width.dilation};
            const auto values =
                depthwise::load(in.image.data + in.image.offset(at) + channel, in.image.holds(at.y, at.x));
            CUTE_UNROLL
            for (int c = 0; c < 8; ++c) own[half][c] = fmaf(values[c], weights[c], own[half][c]);
          }
        }
      }
      transpose(own[0]), transpose(own[1]);
      CUTE_UNROLL
      for (int i = 0; i < 16; ++i) {
        if (first + i / 4 < Base::WarpStrip::kMmaN)
          sums[0][first + i / 4].values[i % 4] = own[i / 2 % 2][i / 4 * 2 + i % 2];
      }
    }
  }

 private:
  // Lane q of a quad gets pair q of each lane's four.
  static __device__ void transpose(depthwise::Sums& pairs) {
    CUTE_UNROLL
    for (int bit = 1; bit < 4; bit *= 2) {
      const bool upper = lane_index() & bit;
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (i / 2 & bit) continue;
        const float low = pairs[i], high = pairs[i + 2 * bit], got = __shfl_xor_sync(~0u, upper ? low : high, bit);
        pairs[i] = upper ? got : low, pairs[i + 2 * bit] = upper ? high : got;
      }
    }
  }
};

}  // namespace codegen::sm80
