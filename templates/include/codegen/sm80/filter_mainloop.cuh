// The gradient of a convolution's filter, as a GEMM along the output's pixels. A is the output's gradient, with a row
// for each filter. B has a column for each element of a filter, and is gathered through L1. A group is a batch.
#pragma once

#include <codegen/sm80/tiled_mainloop.cuh>
#include <codegen/volume.cuh>

namespace codegen::sm80 {

template <class Product, template <class> class Input = Image>
struct FilterMainloop : Product {
  using Element = typename Product::B::Element;
  using Pixel = typename Input<Element>::Pixel;
  static constexpr int kRun = 16 / sizeof(Element);
  static_assert(!Product::B::kKMajor && Product::kTileN / kRun <= Product::kTileM);

  struct Storage {
    typename Product::Storage stages;
    Pixel distances[Product::kTileM];  // of each run of the tile's columns, from a pixel's corner
  };

  struct Arguments : TiledMainloop<Product>::Arguments {
    Input<Element> image;
  };

  static __device__ void run(const Arguments& in, const TileWork& work, Storage& storage,
                             typename Product::Sums& sums) {
    CUTE_NO_UNROLL
    for (int run = threadIdx.x; run < Product::kTileN / kRun; run += Product::kThreads) {
      storage.distances[run] = in.image.distance(in.image.tap(work.column + run * kRun));
    }
    __syncthreads();
    using CursorA = TiledCursor<typename Product::A, typename Product::ThreadMapA, Product::kTileK>;
    Product::multiply_by(
        CursorA(in.a, in.a, work, work.row, in.m, in.k), [&] { return Cursor(in, work, storage.distances); }, work,
        storage.stages, sums);
  }

 private:
  class Cursor {
    using Own = Accesses<typename Product::ThreadMapB, false>;

   public:
    __device__ Cursor(const Arguments& in, const TileWork& work, const Pixel* distances)
        : in_(in),
          distances_(distances + Own::first().position / kRun),
          group_(reinterpret_cast<const char*>(in.image.data + work.batch * in.image.group_step)),
          first_(last_iteration(work) * Product::kTileK + Own::first().k) {}

    // Any stage may reach into the padding, so every copy is exact.
    template <bool>
    __device__ void copy(void* target, int access) const {
      const Place at = Own::from_first(access);
      const Pixel pixel = in_.image.pixel(first_ + at.k, first_ < 0 ? first_ : in_.k);
      const Pixel by = distances_[at.position / kRun];
      cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Always>(
          target, group_ + pixel.offset + by.offset, in_.image.holds(pixel, by));
    }

    __device__ void retreat() { first_ -= Product::kTileK; }
    __device__ void stop() { first_ = -1; }

   private:
    const Arguments& in_;
    const Pixel* distances_;
    const char* group_;
    int first_;  // of this thread's pixels in the stage
  };
};

}  // namespace codegen::sm80
