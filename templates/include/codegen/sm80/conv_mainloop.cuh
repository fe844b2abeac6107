// Convolution as a GEMM whose A is never stored: a row for each output pixel, and along K the filter's rows, taps and
// channels. The filter is an ordinary B, and a group is a batch. A is always gathered, through L1.
#pragma once

#include <codegen/sm80/tiled_mainloop.cuh>
#include <codegen/volume.cuh>

namespace codegen::sm80 {

template <class Product, template <class> class Input = Image>
struct ConvMainloop : Product {
  using Element = typename Product::A::Element;
  using Pixel = typename Input<Element>::Pixel;
  using Tap = typename Input<Element>::Tap;

  struct Storage {
    typename Product::Storage stages;
    Pixel pixels[Product::kTileM];
  };

  struct Arguments : TiledMainloop<Product>::Arguments {
    Input<Element> image;
  };

  static __device__ void run(const Arguments& in, const TileWork& work, Storage& storage,
                             typename Product::Sums& sums) {
    CUTE_NO_UNROLL
    for (int row = threadIdx.x; row < Product::kTileM; row += Product::kThreads) {
      storage.pixels[row] = in.image.pixel(work.row + row, in.k ? in.m : 0);
    }
    __syncthreads();
    if constexpr (sizeof(Element) == 2) {
      if (in.image.channels == 4) {
        return Product::multiply(Cursor<2>(in.image, work, storage.pixels), in, work, storage.stages, sums);
      }
    }
    Product::multiply(Cursor<1>(in.image, work, storage.pixels), in, work, storage.stages, sums);
  }

 private:
  // A thread's 16 bytes are channels of this many Taps.
  template <int Taps>
  class Cursor {
    using Own = Accesses<typename Product::ThreadMapA>;
    static constexpr int kBytes = 16 / Taps;

   public:
    __device__ Cursor(const Input<Element>& image, const TileWork& work, const Pixel* pixels)
        : image_(image), pixels_(pixels + Own::first().position), group_(image.data + work.batch * image.group_step) {
      back_ = image.reversed(image.tap(Product::kTileK));
      CUTE_UNROLL
      for (int i = 0; i < Taps; ++i)
        taps_[i] = image.tap(last_iteration(work) * Product::kTileK + Own::first().k + 4 * i);
    }

    // Any stage may reach into the padding, so every copy is exact.
    template <bool>
    __device__ void copy(void* target, int access) const {
      const Pixel pixel = pixels_[Own::from_first(access).position];
      CUTE_UNROLL
      for (int i = 0; i < Taps; ++i) {
        const Pixel by = image_.distance(taps_[i]);
        const char* origin = reinterpret_cast<const char*>(group_) + by.offset;
        asm("" : "+l"(origin));  // or the compiler takes the sum apart, and repeats it for every pixel
        cutlass::arch::cp_async_zfill<kBytes, cutlass::arch::CacheOperation::Always>(
            static_cast<char*>(target) + i * kBytes, origin + pixel.offset, image_.holds(pixel, by));
      }
    }

    __device__ void retreat() {
      CUTE_UNROLL
      for (Tap& tap : taps_) image_.advance(tap, back_);
    }

    __device__ void stop() {
      CUTE_UNROLL
      for (Tap& tap : taps_) image_.leave_filter(tap);
    }

   private:
    const Input<Element>& image_;
    const Pixel* pixels_;
    const Element* group_;
    Tap taps_[Taps], back_;
  };
};

}  // namespace codegen::sm80
