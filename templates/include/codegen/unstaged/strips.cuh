// Adds up the sums of the warps along K, through shared memory and always in K order. That also deals the tile out
// afresh, so that as many warps as can run the epilogue, each with the columns that it needs together.
#pragma once

#include <codegen/epilogue/strips.cuh>

namespace codegen::unstaged {

// A strip has Slices adjacent slices and Width columns. The strips go down the tile first.
template <class Product, class Columns, int Slices, int Width>
struct SummedStrips {
  using Own = OwnStrips<Product, Columns>;
  using Source = typename Own::WarpStrip;
  using WarpStrip = Strip<Slices, 16, Width>;
  static constexpr int kSums = Columns::kSums, kAcross = Product::kTileN / kSums / 8;
  static constexpr int kDown = Product::kTileM / (16 * Slices), kCount = kDown * kAcross / WarpStrip::kMmaN;
  using Part = Fragment[Product::kTileM / 16 * kSums][kAcross][32];
  static constexpr int kSharedBytes = Product::kWarpsK * sizeof(Part);
  static_assert(Product::kTileM % (16 * Slices) == 0 && kAcross % WarpStrip::kMmaN == 0 && kCount <= Product::kWarps);

  static __device__ int row(int warp) { return unsigned(warp) % kDown * 16 * Slices; }
  static __device__ int column(int tile, int warp) {
    return unsigned(tile) / Own::kNarrowing + unsigned(warp) / kDown * Width;
  }

  // Calls `then` only for a warp whose strip is `wanted`.
  template <class Then>
  static __device__ void arrange(Fragment* products, char* memory, int warp, bool wanted, const Then& then) {
    const auto at = [&](int part, int row, int column, int index, int across) -> Fragment& {
      Part& sums = reinterpret_cast<Part*>(memory)[part];
      return sums[unsigned(row) / 16 * kSums + index / across][unsigned(column) / 8 + index % across][lane_index()];
    };
    Own::arrange(products, memory, warp, [&](const Fragment* sums) {
      CUTE_UNROLL
      for (int i = 0; i < Source::kFragments * kSums; ++i) {
        at(Product::first_step(warp), Own::row(warp), Own::column(0, warp), i, Source::kMmaN) = sums[i];
      }
    });
    __syncthreads();
    if (!wanted) return;
    Fragment sums[WarpStrip::kFragments * kSums];
    CUTE_UNROLL
    for (int i = 0; i < WarpStrip::kFragments * kSums; ++i) {
      sums[i] = at(0, row(warp), column(0, warp), i, WarpStrip::kMmaN);
      CUTE_UNROLL
      for (int part = 1; part < Product::kWarpsK; ++part) {
        add<false>(sums[i], at(part, row(warp), column(0, warp), i, WarpStrip::kMmaN));
      }
    }
    then(sums);
  }
};

}  // namespace codegen::unstaged
