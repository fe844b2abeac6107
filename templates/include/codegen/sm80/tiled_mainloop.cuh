// The mainloop for plain matrices. Every mainloop makes a cursor over A, and its Product does the rest.
#pragma once

#include <codegen/sm80/operand.cuh>

namespace codegen::sm80 {

template <class Product>
struct TiledMainloop : Product {
  struct Arguments {
    TiledMatrix a;
    typename Product::B::Matrix b, b_up;
    int m, n, k;

    __device__ int row_of_a(const TileWork&, int row) const { return ::min(row, m - 1); }
  };

  template <class... Scaler>
  static __device__ void run(const Arguments& in, const TileWork& work, typename Product::Storage& storage,
                             typename Product::Sums& sums, Scaler&... scaler) {
    using Cursor = TiledCursor<typename Product::A, typename Product::ThreadMapA, Product::kTileK>;
    Product::multiply(Cursor(in.a, in.a, work, work.row, in.m, in.k), in, work, storage, sums, scaler...);
  }
};

}  // namespace codegen::sm80
