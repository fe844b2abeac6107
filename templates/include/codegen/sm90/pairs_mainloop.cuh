// The mainloop for a sum of products whose pairs have one type and one layout. Along K, each pair's tiles follow the
// last pair's, so to the scheduler and to the consumers it is one longer product.
#pragma once

#include <codegen/sm90/tiled_mainloop.cuh>

namespace codegen::sm90 {

template <class Product, class ClusterShape, int Pairs>
struct PairsMainloop : TiledMainloop<Product, ClusterShape> {
  using Tiled = TiledMainloop<Product, ClusterShape>;

  struct Arguments : Tiled::Arguments {
    typename Tiled::Arguments later[Pairs - 1];

    __device__ void prefetch() const {
      CUTE_UNROLL
      for (int index = 0; index < Pairs; ++index) pair(index).prefetch();
    }

    __device__ const typename Tiled::Arguments& pair(int index) const { return index ? later[index - 1] : *this; }
  };

  // Run by one thread. `with_staged_addends`, on the host, counts the iterations in the same way.
  static __device__ void load(const Arguments& in, typename Tiled::Pipeline& pipeline,
                              typename Tiled::PipelineState& state, typename Tiled::Storage& storage, TileWork work) {
    int end = work.k_begin + work.k_count;
    CUTE_UNROLL
    for (int index = 0; index < Pairs; ++index) {
      const int iterations = unsigned(::max(in.pair(index).k, 1) - 1) / (Tiled::kTileK * Tiled::kClusterK) + 1;
      work.k_count = ::min(end, iterations) - work.k_begin;
      if (work.k_count > 0) Tiled::load_tiles(in.pair(index), pipeline, state, storage, work, false);
      work.k_begin = ::max(work.k_begin - iterations, 0);
      end -= iterations;
    }
  }
};

}  // namespace codegen::sm90
