// Takes the sums from where a product leaves them to the strips that an epilogue needs.
//
// `arrange` calls `then` with a warp's own. Every warp of a team must call it.
#pragma once

#include <codegen/strip.cuh>

namespace codegen {

// Each warp keeps what it has multiplied.
template <class Product, class Columns>
struct OwnStrips {
  using Source = typename Product::WarpStrip;
  static constexpr int kNarrowing = Columns::kSums / Product::kSums;  // 2 where the sums are interleaved
  using WarpStrip = Strip<Source::kMmaM, Source::kMmaStride, Source::kColumns / kNarrowing>;
  static constexpr int kCount = Product::kWarps, kSharedBytes = 0;

  // Where a warp's strip starts: down the tile, and along the output, if the tile starts at column `tile` of B.
  static __device__ int row(int warp) { return Product::strip_row(warp); }
  static __device__ int column(int tile, int warp) { return unsigned(tile + Product::strip_column(warp)) / kNarrowing; }

  template <class Then>
  static __device__ void arrange(Fragment* sums, char*, int, const Then& then) {
    if constexpr (kNarrowing == 1) {
      then(sums);
    } else {
      constexpr int kWidth = WarpStrip::kMmaN;
      Fragment parted[Source::kFragments];
      CUTE_UNROLL
      for (int i = 0; i < Source::kFragments; ++i) {
        const int slice = i / (2 * kWidth), odd = i / kWidth % 2;
        parted[i] = every_other(sums + 2 * (slice * kWidth + i % kWidth), odd);
      }
      then(parted);
    }
  }

 private:
  // The even or the odd columns of two fragments. Lane q of a quad has the qth of each, and wants 2q and 2q + 1 of the
  // eight. Even lanes send the first fragment's while odd ones send the second's, and then the other way round.
  static __device__ Fragment every_other(const Fragment* two, int odd) {
    const int q = lane_index() % 4, from = q % 2 * 2 + q / 2;
    Fragment result;
    CUTE_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const float first = two[0].values[i + odd], second = two[1].values[i + odd];
      const float x = __shfl_sync(~0u, q % 2 ? second : first, from, 4);
      const float y = __shfl_sync(~0u, q % 2 ? first : second, from ^ 1, 4);
      result.values[i] = q < 2 ? x : y, result.values[i + 1] = q < 2 ? y : x;
    }
    return result;
  }
};

// Where a warp multiplies fewer columns than the epilogue needs together, the warps trade sums through shared memory.
// The new strips have Slices adjacent slices and one group of columns. They go down the tile first, and there may be
// fewer of them than there are warps.
template <class Product, class Columns, int Slices>
struct TradedStrips {
  using Own = OwnStrips<Product, Columns>;
  using Source = typename Own::WarpStrip;
  using WarpStrip = Strip<Slices, 16, Columns::kCount>;
  static constexpr int kSums = Columns::kSums, kTileFragments = Product::kTileN / kSums / 8;
  static constexpr int kDown = Product::kTileM / (16 * Slices), kCount = kDown * kTileFragments / WarpStrip::kMmaN;
  static constexpr int kSharedBytes = Product::kWarps * Source::kMmaN * 32 * sizeof(Fragment);
  static_assert(Product::kTileM % (16 * Slices) == 0 && kTileFragments % WarpStrip::kMmaN == 0);
  static_assert(kCount <= Product::kWarps);

  static __device__ int row(int warp) { return unsigned(warp) % kDown * 16 * Slices; }
  static __device__ int column(int tile, int warp) {
    return unsigned(tile) / Own::kNarrowing + unsigned(warp) / kDown * Columns::kCount;
  }

  // In each round, every warp offers one sum of one of its slices.
  template <class Then>
  static __device__ void arrange(Fragment* products, char* memory, int warp, const Then& then) {
    Own::arrange(products, memory, warp, [&](const Fragment* sums) {
      const auto place = [&](int row, int column) {
        const int fragment = Source::number_at(row) * kTileFragments + column / 8;
        return reinterpret_cast<Fragment*>(memory) + 32 * fragment + lane_index();
      };
      Fragment traded[WarpStrip::kFragments * kSums] = {};
      CUTE_UNROLL
      for (int round = 0; round < Source::kMmaM * kSums; ++round) {
        Fragment* offered = place(Own::row(warp), Own::column(0, warp));
        CUTE_UNROLL
        for (int i = 0; i < Source::kMmaN; ++i) offered[32 * i] = sums[round * Source::kMmaN + i];
        await_team();
        CUTE_UNROLL
        for (int slice = 0; slice < Slices; ++slice) {
          const unsigned first = row(warp) + 16 * slice;
          if (warp >= kCount || first / Source::kMmaStride % Source::kMmaM != round / kSums) continue;
          const Fragment* wanted = place(first, column(0, warp));
          CUTE_UNROLL
          for (int i = 0; i < WarpStrip::kMmaN; ++i) {
            traded[(slice * kSums + round % kSums) * WarpStrip::kMmaN + i] = wanted[32 * i];
          }
        }
        await_team();
      }
      then(traded);
    });
  }

 private:
  static __device__ void await_team() { asm volatile("bar.sync 1, %0;" ::"n"(32 * Product::kWarps) : "memory"); }
};

}  // namespace codegen
