// A product whose batches each take their own range of K, from the same A and B. Neither is K-major.
#pragma once

#include <codegen/ranged.hpp>
#include <codegen/sm80/tiled_mainloop.cuh>

namespace codegen::sm80 {

template <class Product>
struct RangedMainloop : Product {
  using Tiled = TiledMainloop<Product>;
  static_assert(!Product::A::kKMajor && !Product::B::kKMajor);

  struct Arguments : Tiled::Arguments {
    const int* bounds;
  };

  static __device__ void run(const Arguments& in, const TileWork& work, typename Product::Storage& storage,
                             typename Product::Sums& sums) {
    const int begin = in.bounds[work.batch], depth = in.bounds[work.batch + 1] - begin;
    const auto part = [&](const TiledMatrix& x) {
      return TiledMatrix{static_cast<const char*>(x.data) + begin * x.stride, x.stride, 0};
    };
    Tiled::run({part(in.a), part(in.b), {}, in.m, in.n, depth}, work, storage, sums);
  }
};

}  // namespace codegen::sm80
