// A convolution's input and geometry: which element each output pixel multiplies by each element of a filter.
#pragma once

#include <codegen/prelude.cuh>

namespace codegen {

struct Axis {
  int size, out;  // of the input and the output
  int taps, stride, dilation, padding;
  int64_t step;  // elements from one input pixel to the next
};

// Where an output pixel's first tap falls, which may be in the padding.
struct Corner {
  int image, y, x;
};

// A place along a filter, whose elements go channel by channel, then tap by tap, then row by row.
struct Tap {
  int row, column, channel;
};

// What a gather notes of each row of a tile.
struct alignas(16) Pixel {
  static constexpr int kFarAway = -(1 << 30);  // outside any image, even if added to itself

  int64_t offset;  // of its corner, in bytes
  int y, x;
};

template <class Element>
struct Image {
  using Tap = codegen::Tap;
  using Pixel = codegen::Pixel;

  const Element* data;
  Axis height, width;
  int channels;  // of one group
  int64_t image_step, group_step;

  __device__ Corner corner(unsigned pixel) const {
    const unsigned line = pixel / width.out, image = line / height.out;
    return {int(image), int(line - image * height.out) * height.stride - height.padding,
            int(pixel - line * width.out) * width.stride - width.padding};
  }

  __device__ int64_t offset(const Corner& at) const {
    return at.image * image_step + at.y * height.step + at.x * width.step;
  }

  __device__ Pixel pixel(int row, int rows) const {
    const Corner at = corner(row);
    return {offset(at) * int(sizeof(Element)), row < rows ? at.y : Pixel::kFarAway, at.x};
  }

  __device__ bool holds(int y, int x) const { return unsigned(y) < height.size && unsigned(x) < width.size; }
  __device__ bool holds(const Pixel& pixel, const Pixel& by) const { return holds(pixel.y + by.y, pixel.x + by.x); }

  __device__ Tap tap(unsigned element) const {
    const unsigned index = element / channels, row = index / width.taps;
    return {int(row), int(index - row * width.taps), int(element - index * channels)};
  }

  // From a pixel's corner to this element of its window. Off either end of the filter, that is outside any image.
  __device__ Pixel distance(const Tap& tap) const {
    const Corner by{0, tap.row * height.dilation, tap.column * width.dilation};
    const int down = unsigned(tap.row) < height.taps ? by.y : Pixel::kFarAway;
    return {(offset({0, down, by.x}) + tap.channel) * int(sizeof(Element)), down, by.x};
  }

  // Adds with carries, so that a mainloop need not divide.
  __device__ void advance(Tap& tap, const Tap& by) const {
    tap = {tap.row + by.row, tap.column + by.column, tap.channel + by.channel};
    if (tap.channel >= channels) tap.channel -= channels, ++tap.column;
    if (tap.column >= width.taps) tap.column -= width.taps, ++tap.row;
  }

  // What `advance` takes to go back by `step`: up a row or more, and then forward.
  __device__ Tap reversed(const Tap& step) const {
    return {-step.row - 1, width.taps - 1 - step.column, channels - step.channel};
  }

  static __device__ void leave_filter(Tap& tap) { tap.row = -1; }
};

}  // namespace codegen
