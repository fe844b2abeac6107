// How a block's eight warps divide its tile: along M, then along N, and those that are left along K. A tile's K is what
// one warp loads at a time, and the warps along K take such steps in turn.
#pragma once

#include <codegen/sm80/warps.cuh>

namespace codegen::unstaged {

template <class TileShape, class WarpLayout, int Matrices>
struct Warps : sm80::Warps<TileShape, WarpLayout, Matrices> {
  using Plane = sm80::Warps<TileShape, WarpLayout, Matrices>;
  static constexpr int kWarps = 8, kThreads = 32 * kWarps, kWarpsK = kWarps / Plane::kWarps;
  static constexpr int kMmaM = Plane::kRows / 16, kMmaN = Plane::kColumns / 8;
  static constexpr int kRun = Plane::WarpStrip::kMmaN;  // the fragments of `gate`, and then of `up`
  static constexpr bool kIntegerSums = false;
  static_assert(kWarps % Plane::kWarps == 0);

  static __device__ int strip_row(int warp) { return Plane::strip_row(warp); }
  static __device__ int strip_column(int warp) { return Plane::strip_column(unsigned(warp) % Plane::kWarps); }
  static __device__ int first_step(int warp) { return unsigned(warp) / Plane::kWarps; }
};

}  // namespace codegen::unstaged
