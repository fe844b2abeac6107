// The gradient of a convolution's filter, as a GEMM along the output's pixels. A is the output's gradient, with a row
// for each filter. B is never stored: it has a column for each element of a filter, and is a convolution's A turned
// round. Neither is K-major, so a stage of B is slabs of 64 elements for each of its pixels. A group is a batch.
#pragma once

#include <codegen/sm90/conv_mainloop.cuh>

namespace codegen::sm90 {

template <class Product, class ClusterShape, template <class> class Input = Image>
struct FilterMainloop : TiledMainloop<Product, ClusterShape> {
  using Tiled = TiledMainloop<Product, ClusterShape>;
  using A = typename Product::A;
  using B = typename Product::B;
  using Element = typename B::Element;
  using Pixel = typename Input<Element>::Pixel;
  using Tap = typename Input<Element>::Tap;
  using Pipeline = typename Tiled::Pipeline;
  using PipelineState = typename Tiled::PipelineState;
  using Storage = typename Tiled::Storage;
  static constexpr int kTileM = Tiled::kTileM, kTileN = Tiled::kTileN, kTileK = Tiled::kTileK, kSlab = 64;
  static constexpr bool kMayGather = true;
  static_assert(!A::kKMajor && !B::kKMajor && B::kInner == kSlab && B::kOuter == kTileK && Tiled::kClusterM == 1);

  struct Arguments : Tiled::Arguments {
    Input<Element> image;
    Loader loader;  // which is not kTiled
    Tap slab;       // its elements, as a distance along the filter

    __device__ bool gathers() const { return loader == Loader::kGather; }

    __device__ void prefetch() const {
      this->a.template prefetch<A>(this->m);
      if (!gathers()) this->prefetch_b();
    }
  };

  // Run by one thread. A slab is some channels of one tap.
  static __device__ void load(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                              const TileWork& work) {
    const auto& image = in.image;
    const Tap first = image.tap(work.column);
    const int bytes = B::template loaded_bytes<kTileN, kTileK>(in.n - work.column);
    fill(in, pipeline, state, storage, work, bytes, true, [&](Element* stage, uint64_t* full, int k) {
      const auto at = image.corner(k * kTileK);
      for_each_slab(in, work, first, [&](int slab, const Tap& tap) {
        load_pixels<false>(image, work.batch, at, tap, in.b.map, full, stage + slab * kSlab * kTileK);
      });
    });
  }

  // Run by the whole warpgroup, with 8 threads to each pixel of a slab.
  static __device__ void gather(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                                const TileWork& work) {
    const auto& image = in.image;
    const int run = threadIdx.x % 8;
    const Tap first = image.tap(work.column + 8 * run);
    fill(in, pipeline, state, storage, work, 0, threadIdx.x == 0, [&](Element* stage, uint64_t* full, int k) {
      CUTE_NO_UNROLL
      for (int row = threadIdx.x / 8; row < kTileK; row += 16) {
        const Pixel pixel = image.pixel(k * kTileK + row, in.k);
        const char* corner = reinterpret_cast<const char*>(image.data + work.batch * image.group_step) + pixel.offset;
        for_each_slab(in, work, first, [&](int slab, const Tap& tap) {
          const Pixel by = image.distance(tap);
          cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Always>(
              &swizzled<Element, 128>(stage + slab * kSlab * kTileK, row, 16 * run), corner + by.offset,
              image.holds(pixel, by));
        });
      }
      Tiled::arrive_when_copied(full);  // which says why there is no proxy fence
    });
  }

 private:
  template <class LoadB>
  static __device__ void fill(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                              TileWork work, int b_bytes, bool leads, LoadB load_b) {
    if (in.k == 0) work.k_begin = 2;  // one stage, all out of bounds
    const int bytes = b_bytes + A::template loaded_bytes<kTileM, kTileK>(in.m - work.row);
    const auto load_both = [&](Element* stage, uint64_t* full, int k) {
      if (leads) {
        Tiled::template load_tile<A, kTileM, Tiled::kClusterN>(
            stage, full, Tiled::block_n(), Tiled::same_row(), k, work.batch, in.m,
            [&](int offset) { return typename Tiled::Source{in.a, work.row + offset}; });
      }
      load_b(Tiled::stage_of_b(storage, state), full, k);
    };
    Tiled::fill_stages(in, pipeline, state, storage, work, bytes, leads, load_both, /* has_b */ true);
  }

  // Those beyond the filter reach no output, and are left out.
  template <class Visit>
  static __device__ void for_each_slab(const Arguments& in, const TileWork& work, Tap tap, Visit visit) {
    CUTE_NO_UNROLL
    for (int slab = 0; slab < kTileN / kSlab && work.column + slab * kSlab < in.n; ++slab) {
      visit(slab, tap);
      in.image.advance(tap, in.slab);
    }
  }
};

}  // namespace codegen::sm90
