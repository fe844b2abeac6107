// An image with a third axis. A mainloop takes either, since they have the same methods.
#pragma once

#include <codegen/image.cuh>

namespace codegen {

template <class Element>
struct Volume : Image<Element> {
  using Plane = Image<Element>;

  struct Corner : codegen::Corner {
    int z;
  };

  struct Tap : codegen::Tap {
    int plane;
  };

  // It has no more room than an image's, so the depth and the height are at most 2^15 - 1 with their padding.
  struct alignas(16) Pixel {
    int64_t offset;
    int x;
    short y, z;
  };

  Axis depth;

  __device__ Corner corner(unsigned pixel) const {
    const codegen::Corner at = Plane::corner(pixel);
    const unsigned image = unsigned(at.image) / depth.out;
    return {{int(image), at.y, at.x}, int(at.image - image * depth.out) * depth.stride - depth.padding};
  }

  __device__ Pixel pixel(int row, int rows) const { return located(corner(row), 0, row < rows); }

  __device__ bool holds(const Pixel& pixel, const Pixel& by) const {
    return Plane::holds(pixel.y + by.y, pixel.x + by.x) && unsigned(pixel.z + by.z) < depth.size;
  }

  __device__ Tap tap(unsigned element) const {
    const codegen::Tap flat = Plane::tap(element);
    const unsigned plane = unsigned(flat.row) / this->height.taps;
    return {{int(flat.row - plane * this->height.taps), flat.column, flat.channel}, int(plane)};
  }

  __device__ Pixel distance(const Tap& tap) const {
    const Corner by{{0, tap.row * this->height.dilation, tap.column * this->width.dilation},
                    tap.plane * depth.dilation};
    return located(by, tap.channel, unsigned(tap.plane) < depth.taps);
  }

  __device__ void advance(Tap& tap, const Tap& by) const {
    Plane::advance(tap, by), tap.plane += by.plane;
    if (tap.row >= this->height.taps) tap.row -= this->height.taps, ++tap.plane;
  }

  __device__ Tap reversed(const Tap& step) const {
    Tap back{Plane::reversed(step), -step.plane - 1};
    back.row += this->height.taps;
    return back;
  }

  static __device__ void leave_filter(Tap& tap) { tap.plane = -1; }

 private:
  __device__ Pixel located(const Corner& at, int channel, bool exists) const {
    return {(Plane::offset(at) + at.z * depth.step + channel) * int(sizeof(Element)),
            exists ? at.x : codegen::Pixel::kFarAway, short(at.y), short(at.z)};
  }
};

}  // namespace codegen
