// How a block's warps divide its tile. They go along M first. With two Matrices, each warp has `gate` columns, then the
// matching `up` columns.
#pragma once

#include <codegen/strip.cuh>

namespace codegen::sm80 {

template <class TileShape, class WarpLayout, int Matrices>
struct Warps {
  static constexpr int kTileM = cute::get<0>(TileShape{}), kTileN = cute::get<1>(TileShape{});
  static constexpr int kTileK = cute::get<2>(TileShape{}), kClusterM = 1, kClusterN = 1, kClusterK = 1;
  static constexpr int kWarpsM = cute::size<0>(WarpLayout{}), kWarps = cute::size(WarpLayout{}), kThreads = 32 * kWarps;
  static constexpr int kRows = kTileM / kWarpsM, kColumns = kTileN / (kWarps / kWarpsM);  // of a warp
  static constexpr int kSums = Matrices;  // for each element of the output

  using WarpStrip = Strip<kRows / 16, 16, kColumns / kSums>;
  using Sums = Fragment[kRows / 16][kColumns / 8];

  // Where a warp's strip starts in the tile.
  static __device__ int strip_row(int warp) { return unsigned(warp) % kWarpsM * kRows; }
  static __device__ int strip_column(int warp) { return unsigned(warp) / kWarpsM * WarpStrip::kColumns; }
};

}  // namespace codegen::sm80
