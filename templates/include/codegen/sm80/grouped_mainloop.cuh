// A grouped product: each group of A's rows has its own B, which is a batch. A thread keeps to the same rows, and notes
// where they are, so tokens are never copied into their experts' order.
#pragma once

#include <codegen/sm80/tiled_mainloop.cuh>

namespace codegen::sm80 {

template <class Product>
struct GroupedMainloop : Product {
  struct Arguments : TiledMainloop<Product>::Arguments {
    RoutedRows routed;

    __device__ int row_of_a(const TileWork& work, int row) const { return routed.source(row, work.end); }
  };

  template <class... Scaler>
  static __device__ void run(const Arguments& in, const TileWork& work, typename Product::Storage& storage,
                             typename Product::Sums& sums, Scaler&... scaler) {
    Product::multiply(Cursor(in, work), in, work, storage, sums, scaler...);
  }

 private:
  class Cursor {
    using Own = Accesses<typename Product::ThreadMapA>;
    static constexpr int kSize = sizeof(typename Product::A::Element);

   public:
    __device__ Cursor(const Arguments& in, const TileWork& work) {
      const Place own = Own::first();
      const int first = work.row + own.position, k = last_iteration(work) * Product::kTileK + own.k;
      left_ = {work.end - first, in.k - k};
      CUTE_UNROLL
      for (int i = 0; i < Own::kCount; ++i) {
        const int row = ::min(first + Own::from_first(i).position, work.end - 1);
        rows_[i] = in.routed.order ? in.routed[row] : static_cast<const char*>(in.a.data) + row * in.a.stride;
        rows_[i] += int64_t(k) * kSize;
      }
    }

    template <bool Exact>
    __device__ void copy(void* target, int access) const {
      const bool wanted = Own::from_first(access).position < left_.position;
      if constexpr (Exact) {
        copy_rest(target, rows_[access], wanted ? ::min(left_.k, 16) * kSize : 0);
      } else {
        copy_if(target, rows_[access], wanted);
      }
    }

    __device__ void retreat() {
      left_.k += Product::kTileK;
      CUTE_UNROLL
      for (const char*& row : rows_) row -= Product::kTileK * kSize;
    }

    __device__ void stop() { left_.position = 0; }

   private:
    const char* rows_[Own::kCount];
    Place left_;
  };
};

}  // namespace codegen::sm80
