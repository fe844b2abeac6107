// Which worker multiplies which K range of which output tile. A worker is a cluster of blocks, and a tile
// here is the cluster's. This is plain C++, so the same code runs in kernels and in tests on the CPU.
#pragma once

#ifdef __CUDACC__
#define CODEGEN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define CODEGEN_HOST_DEVICE inline
#endif

namespace codegen {

struct TileCoord {
  int m, n, batch;
};

// Numbers the tiles so that those in flight together form a block, which shares its operands in L2: across a
// band of `band` tiles first, then along it. Every other band is walked backwards, so that it starts on the
// operands that the last one ended on.
struct Raster {
  int tiles_m, tiles_n, batches;
  int band;
  int along_n;  // consecutive tiles are neighbours along N rather than M

  CODEGEN_HOST_DEVICE int tiles() const { return tiles_m * tiles_n * batches; }

  CODEGEN_HOST_DEVICE TileCoord operator()(int tile) const {
    const unsigned across = along_n ? tiles_n : tiles_m, along = along_n ? tiles_m : tiles_n;
    const unsigned batch = tile / (across * along), in_batch = tile - batch * across * along;
    const unsigned index = in_batch / (band * along), in_band = in_batch - index * band * along;
    const unsigned first = index * band, width = across - first < unsigned(band) ? across - first : band;
    const unsigned step = in_band / width;
    const int fast = first + in_band - step * width, slow = index % 2 ? along - 1 - step : step;
    return along_n ? TileCoord{slow, fast, int(batch)} : TileCoord{fast, slow, int(batch)};
  }
};

// K is counted in iterations of the mainloop.
struct Work {
  int tile;
  int k_begin, k_count;  // k_count is 0 when the worker has finished
};

// Workers take whole tiles in turn.
struct DataParallel {
  Raster raster;
  int k_tiles;

  CODEGEN_HOST_DEVICE Work work(int worker, int workers, int step) const {
    const int tile = worker + step * workers;
    return {tile, 0, tile < raster.tiles() ? k_tiles : 0};
  }
};

}  // namespace codegen
