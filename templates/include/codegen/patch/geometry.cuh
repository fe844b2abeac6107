// Which part of the image a tile needs, and how that patch lies in shared memory.
//
// A tile is some lines of 16 output pixels, by 8 filters for each warp. A line may be 8 pixels from each of two
// images, which wastes less on a narrow one. Channels are counted in vectors of 8.
#pragma once

#include <codegen/direct.cuh>
#include <codegen/sm80/copy.cuh>

namespace codegen::patch {
using namespace direct;

constexpr int kPixels = 16;  // of a tile's line, which are the rows of one mma.sync

template <int Rows, int Columns, int Stride, int Dilation>
struct Taps {
  static constexpr int kRows = Rows, kColumns = Columns, kStride = Stride, kDilation = Dilation;

  // The input pixels from the first to the last that `outputs` adjacent output pixels read.
  static constexpr int span(int outputs, int taps) { return (outputs - 1) * Stride + (taps - 1) * Dilation + 1; }
};

// The channels and the filters of one group.
template <int Channels, int Filters>
struct Group {
  static constexpr int kChannels = Channels, kFilters = Filters;
  // Whether a warp multiplies other groups' channels too, by weights of zero.
  static constexpr bool kMixes = Channels % 8 || Filters % 8;

  static constexpr int first_channel(unsigned filter) { return filter / Filters * Channels; }

  // The most vectors that `count` filters read, where the first of them is a multiple of `count`.
  static constexpr int vectors(int count) {
    int most = 0;
    for (int first = 0; first < 8 * Filters * count; first += count) {
      most = cute::max(most, (first_channel(first + count - 1) + Channels + 7) / 8 - first_channel(first) / 8);
    }
    return most;
  }
};

// The first pixel and filter of a tile, in the output.
struct Tile {
  int image, y, x, filter;
  int images;  // from this one to the last
};

template <class Taps, class Group, int Lines, int Warps, int Images>
class Patch {
  static constexpr int kRun = kPixels / Images;  // a line's pixels in one image
  static constexpr int kWidth = Taps::span(kRun, Taps::kColumns), kPhase = cute::ceil_div(kWidth, Taps::kStride);

 public:
  static constexpr int kHeight = Taps::span(Lines, Taps::kRows), kVectors = Group::vectors(8 * Warps);

  // The next output pixel's is always kPitch vectors on, since a line's pixels are sorted by their remainder over the
  // stride. That pitch is odd, so the 8 rows of an ldmatrix fall in different banks.
  static constexpr int kPitch = kVectors | 1;
  static constexpr int index(unsigned y, unsigned x, unsigned vector) {
    return ((y * Taps::kStride + x % Taps::kStride) * kPhase + x / Taps::kStride) * kPitch + vector;
  }

  // How far the view of a line's pixel is from that of its first.
  static constexpr int shift(unsigned pixel) { return index(pixel / kRun * kHeight, 0, 0) + pixel % kRun * kPitch; }

  // Starts this thread's copies. The padding, and channels past the last, become zeros.
  template <class Element>
  __device__ void load(const Image<Element>& image, const Tile& tile) {
    const Corner corner{tile.image, tile.y * Taps::kStride - image.height.padding,
                        tile.x * Taps::kStride - image.width.padding};
    const int first = Group::first_channel(tile.filter) / 8 * 8;
    const Element* origin = image.data + image.offset(corner) + first;
    // Finding a vector takes ten times the instructions of going down to the next, so a thread keeps to a column.
    CUTE_NO_UNROLL
    for (unsigned item = threadIdx.x; item < Images * kWidth * kVectors; item += 32 * Warps) {
      const int vector = item % kVectors, x = item / kVectors % kWidth, later = item / kVectors / kWidth;
      const bool wanted = 8 * vector < image.channels - first && later < tile.images;
      const unsigned height = wanted && unsigned(corner.x + x) < image.width.size ? image.height.size : 0;
      const Element* source = origin + image.offset({later, 0, x}) + 8 * vector;
      cute::uint128_t* target = &vectors[index(later * kHeight, x, vector)];
      CUTE_UNROLL
      for (int y = 0; y < kHeight; ++y, source += image.height.step) {
        sm80::copy_rest(target + index(y, 0, 0), reinterpret_cast<const char*>(source),
                        unsigned(corner.y + y) < height ? 16 : 0);
      }
    }
    sm80::cp_async_fence();
  }

  cute::uint128_t vectors[Images * kHeight * Taps::kStride * kPhase * kPitch];
};

}  // namespace codegen::patch
