// The schedule of a product whose batches each take their own range of K, which only the device knows.
#pragma once

#include <codegen/scheduler.hpp>

namespace codegen {

// Workers take whole tiles in turn. A batch whose range is empty multiplies one stage of zeros.
template <int TileK>
struct Ranged {
  static constexpr bool kSharesTiles = false, kGrouped = false;
  Raster raster;
  const int* bounds;  // where each batch's range starts, and where the last ends

  CODEGEN_HOST_DEVICE Work work(int worker, int workers, int step) const {
    const int tile = worker + step * workers;
    if (tile >= raster.tiles()) return {};
    const int batch = quotient(tile, raster.tiles_m * raster.tiles_n);
    const unsigned depth = bounds[batch + 1] - bounds[batch];
    return {tile, 0, depth ? int((depth + TileK - 1) / TileK) : 1, -1};
  }
};

template <int TileK>
constexpr bool kIsAnInput<Ranged<TileK>> = true;

}  // namespace codegen
