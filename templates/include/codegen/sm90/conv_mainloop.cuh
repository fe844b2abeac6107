// Convolution as a GEMM whose A is never stored: a row for each output pixel, and along K the filter's rows, taps and
// channels. The filter is an ordinary B, and a group is a batch. The host chooses one of three ways to load A.
#pragma once

#include <codegen/sm90/im2col.cuh>
#include <codegen/sm90/tiled_mainloop.cuh>
//
#include <cutlass/arch/memory_sm80.h>

namespace codegen::sm90 {

enum class Loader {
  kTiled,   // a 1x1 filter on every pixel: the image is A
  kIm2col,  // TMA walks the pixels; a stage is some channels of one tap
  kGather,  // the producer's 128 threads copy 16 bytes each, so a stage may hold several thin taps
};

template <class Product, class ClusterShape, template <class> class Input = Image>
struct ConvMainloop : TiledMainloop<Product, ClusterShape> {
  using Tiled = TiledMainloop<Product, ClusterShape>;
  using A = typename Product::A;
  using Element = typename A::Element;
  using Pixel = typename Input<Element>::Pixel;
  using Tap = typename Input<Element>::Tap;
  using Pipeline = typename Tiled::Pipeline;
  using PipelineState = typename Tiled::PipelineState;
  static constexpr int kTileM = Tiled::kTileM, kTileK = Tiled::kTileK, kClusterN = Tiled::kClusterN;
  static constexpr bool kMayGather = true;
  static_assert(A::kKMajor && A::kInner == kTileK && kTileM <= A::kOuter * kClusterN,
                "a block loads one box of A at most");

  struct Storage : Tiled::Storage {
    Pixel pixels[kTileM];
  };

  struct Arguments : Tiled::Arguments {
    Input<Element> image;
    Loader loader;
    Tap stage;  // one stage's elements, as a distance along the filter

    __device__ bool gathers() const { return loader == Loader::kGather; }

    __device__ void prefetch() const {
      if (loader == Loader::kTiled) this->a.template prefetch<A>(this->m);
      if (loader == Loader::kIm2col) cute::prefetch_tma_descriptor(this->a.map);
      this->prefetch_b();
    }
  };

  // Run by one thread.
  static __device__ void load(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                              const TileWork& work) {
    if (in.loader == Loader::kTiled) return Tiled::load(in, pipeline, state, storage, work);
    walk(in, pipeline, state, storage, work, 0, nullptr);
  }

  // Run by the whole warpgroup. Each warp copies a quarter of the rows, and first notes where their pixels are.
  static __device__ void gather(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                                const TileWork& work) {
    __syncwarp();
    CUTE_UNROLL
    for (int step = 0; step < kWarpRows; step += 32) {
      if (step + lane_index() >= kWarpRows) break;
      const int row = first_row() + step + lane_index();
      storage.pixels[row] = in.image.pixel(work.row + row, in.m);
    }
    __syncwarp();
    if (sizeof(Element) == 2 && in.image.channels == 4) {
      gather_by<4>(in, pipeline, state, storage, work);
    } else {
      gather_by<16 / sizeof(Element)>(in, pipeline, state, storage, work);
    }
  }

 protected:
  // Unless it is null, `load_own_b(full, tap)` loads a stage of B, which has `b_bytes`.
  template <class LoadB>
  static __device__ void walk(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                              const TileWork& work, int b_bytes, LoadB load_own_b) {
    constexpr bool kOwnB = !cute::is_same_v<LoadB, decltype(nullptr)>;
    const auto& image = in.image;
    const int first = Tiled::block_n() * A::kOuter, rows = ::max(0, ::min(in.m - work.row, kTileM));
    const auto at = image.corner(work.row + first);
    Tap next = image.tap(work.k_begin * kTileK);
    const int bytes = (rows + A::kOuter - 1) / A::kOuter * A::kOuter * kTileK * sizeof(Element);
    const auto load_a = [&](Element* stage, uint64_t* full, int) {
      const Tap tap = next;
      image.advance(next, in.stage);
      if constexpr (kOwnB) load_own_b(full, tap);
      if (first >= rows) return;
      if constexpr (kClusterN > 1) {
        load_pixels<true>(image, work.batch, at, tap, in.a.map, full, Tiled::same_row(), stage + first * kTileK);
      } else {
        load_pixels<false>(image, work.batch, at, tap, in.a.map, full, stage);
      }
    };
    Tiled::fill_stages(in, pipeline, state, storage, work, bytes + b_bytes, true, load_a, kOwnB);
  }

 private:
  static constexpr int kWarpRows = kTileM / 4;

  static __device__ int first_row() { return threadIdx.x / 32 * kWarpRows; }

  // Adjacent lanes take adjacent runs of Channels, which mostly are adjacent in the image too. The copies go through
  // L1, where the other taps find them.
  template <int Channels>
  static __device__ void gather_by(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                                   const TileWork& work) {
    constexpr int kBytes = Channels * sizeof(Element), kAcross = kTileK / Channels, kDown = 32 / kAcross, kHeld = 4;
    const auto& image = in.image;
    const int run = lane_index() % kAcross, first = first_row() + lane_index() / kAcross;
    Tap tap = image.tap(work.k_begin * kTileK + run * Channels);
    const bool leads = threadIdx.x == 0;
    Tiled::fill_stages(in, pipeline, state, storage, work, 0, leads, [&](Element* stage, uint64_t* full, int) {
      const Pixel by = image.distance(tap);
      const char* origin = reinterpret_cast<const char*>(image.data + work.batch * image.group_step) + by.offset;
      asm("" : "+l"(origin));  // or the compiler takes the sum apart, and repeats it for every pixel
      CUTE_NO_UNROLL
      for (int step = 0; step < kWarpRows; step += kHeld * kDown) {
        uint4 words[kHeld];
        CUTE_UNROLL
        for (int i = 0; i < kHeld; ++i)
          words[i] = reinterpret_cast<const uint4&>(storage.pixels[first + step + i * kDown]);
        CUTE_UNROLL
        for (int i = 0; i < kHeld; ++i) {
          const Pixel& pixel = reinterpret_cast<const Pixel&>(words[i]);
          auto& target =
              swizzled<Element, kTileK * sizeof(Element)>(stage + step * kTileK, first + i * kDown, run * kBytes);
          cutlass::arch::cp_async_zfill<kBytes, cutlass::arch::CacheOperation::Always>(&target, origin + pixel.offset,
                                                                                       image.holds(pixel, by));
        }
      }
      Tiled::arrive_when_copied(full);  // which says why there is no proxy fence
      image.advance(tap, in.stage);
    });
  }
};

}  // namespace codegen::sm90
