// A product whose batches each take their own range of K, from the same A and B. Neither is K-major.
//
// A stage must not reach into a neighbour's range, and TMA knows only a tensor's bounds. So each tensor map has two
// axes along K, with one stride: the outer finds where a range starts, and the inner goes on from there. The stages
// end with the range, and the first starts below 0, where TMA gives zeros.
#pragma once

#include <codegen/ranged.hpp>
#include <codegen/sm90/tiled_mainloop.cuh>

namespace codegen::sm90 {

template <class Product, class ClusterShape>
struct RangedMainloop : TiledMainloop<Product, ClusterShape> {
  using Tiled = TiledMainloop<Product, ClusterShape>;
  using A = typename Product::A;
  using B = typename Product::B;
  using Pipeline = typename Product::Pipeline;
  static constexpr int kTileM = Product::kTileM, kTileN = Product::kTileN, kTileK = Product::kTileK;
  static_assert(!A::kKMajor && !B::kKMajor && Product::kSums == 1);

  struct Arguments : Tiled::Arguments {
    const int* bounds;
  };

  // Run by one thread.
  static __device__ void load(const Arguments& in, Pipeline& pipeline, typename Product::PipelineState& state,
                              typename Product::Storage& storage, const TileWork& work) {
    const int begin = in.bounds[work.batch], lead = work.k_count * kTileK - (in.bounds[work.batch + 1] - begin);
    const int bytes = A::template loaded_bytes<kTileM, kTileK>(in.m - work.row) +
                      B::template loaded_bytes<kTileN, kTileK>(in.n - work.column);
    const auto load_both = [&](auto* stage, uint64_t* full, int k) {
      Tiled::template load_tile<A, kTileM, Tiled::kClusterN>(
          stage, full, Tiled::block_n(), Tiled::same_row(), k, begin, in.m,
          [&](int offset) { return typename Tiled::Source{in.a, work.row + offset, lead}; });
      Tiled::template load_tile<B, kTileN, Tiled::kClusterM>(
          Tiled::stage_of_b(storage, state), full, Tiled::block_m(), Tiled::same_column(), k, begin, in.n,
          [&](int offset) { return typename Tiled::Source{in.b, work.column + offset, lead}; });
    };
    Tiled::fill_stages(in, pipeline, state, storage, work, bytes, true, load_both, /* has_b */ true);
  }
};

}  // namespace codegen::sm90
