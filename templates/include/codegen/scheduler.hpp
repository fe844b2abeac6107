// Which worker multiplies which K range of which output tile. A worker is a cluster of blocks, and a tile
// here is the cluster's. This is plain C++, so the same code runs in kernels and in tests on the CPU.
#pragma once

#ifdef __CUDACC__
#define CODEGEN_HOST_DEVICE __host__ __device__ __forceinline__
#define CODEGEN_NO_UNROLL _Pragma("unroll 1")
#else
#define CODEGEN_HOST_DEVICE inline
#define CODEGEN_NO_UNROLL
#endif

namespace codegen {

struct TileCoord {
  int m, n, batch;
};

// A kernel's first load waits for several divisions, and each of the compiler's takes about 150 cycles. Small numbers
// take under half that in floating point, whose error is then less than the half that is added.
CODEGEN_HOST_DEVICE unsigned quotient(unsigned x, unsigned divisor) {
#ifdef __CUDA_ARCH__
  if (__builtin_expect(x < 1 << 20, true)) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(float(divisor)));
    return (x + 0.5f) * reciprocal;
  }
#endif
  return x / divisor;
}

// Numbers the tiles so that those in flight together form a block, which shares its operands in L2: across a
// band of `band` tiles first, then along it. Every other band is walked backwards, so that it starts on the
// operands that the last one ended on.
struct Raster {
  int tiles_m, tiles_n, batches;
  int band;     // at most the tiles that it crosses
  int along_n;  // consecutive tiles are neighbours along N rather than M

  CODEGEN_HOST_DEVICE int tiles() const { return tiles_m * tiles_n * batches; }

  CODEGEN_HOST_DEVICE TileCoord operator()(int tile) const {
    const unsigned across = along_n ? tiles_n : tiles_m, along = along_n ? tiles_m : tiles_n;
    if (batches == 1 && unsigned(tile) < band * along) {  // a short way for the first tiles, which start the kernel
      const int slow = quotient(tile, band), fast = tile - slow * band;
      return along_n ? TileCoord{slow, fast, 0} : TileCoord{fast, slow, 0};
    }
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
  int part;              // its place, in K order, among the parts of a shared tile; -1 for a whole tile
};

// Whether an earlier kernel writes some of a schedule.
template <class Scheduler>
constexpr bool kIsAnInput = Scheduler::kGrouped;

// Workers take whole tiles in turn.
struct DataParallel {
  static constexpr bool kSharesTiles = false, kGrouped = false;
  Raster raster;
  int k_tiles;

  CODEGEN_HOST_DEVICE Work work(int worker, int workers, int step) const {
    const int tile = worker + step * workers;
    return {tile, 0, tile < raster.tiles() ? k_tiles : 0, -1};
  }
};

// `total` things dealt in order to `count` owners, as evenly as can be. There are at least as many things as owners.
class Shares {
 public:
  CODEGEN_HOST_DEVICE Shares(unsigned total, unsigned count)
      : least_(quotient(total, count)), larger_(total - least_ * count) {}

  CODEGEN_HOST_DEVICE int begin(unsigned owner) const { return owner * least_ + (owner < larger_ ? owner : larger_); }

  CODEGEN_HOST_DEVICE int owner(unsigned thing) const {
    return thing < larger_ * (least_ + 1) ? thing / (least_ + 1) : (thing - larger_) / least_;
  }

 private:
  unsigned least_, larger_;
};

// The parts of one shared tile, and the slots of scratch that hold their partial sums.
struct SharedTile {
  int index;  // among the shared tiles
  int parts;
  int splits, first_tail_slot;
  int finishers;  // 1, or `splits` if no worker has more than one of those parts

  CODEGEN_HOST_DEVICE int slot(int part) const {
    return part < splits ? index * splits + part : first_tail_slot + part - splits;
  }
};

// Data-parallel, split-K and stream-K are settings of this one schedule.
//
// The first `whole_tiles` are not shared. Each of the others has its first `head` iterations cut into `splits`
// equal parts, and workers take all of these pieces in turn. Cutting every tile at the same places keeps the
// workers in step along K, so that they share operands in L2.
//
// What is left of each tile is its tail. The tails, laid end to end, are dealt evenly to `tail_workers`: those
// that the last wave leaves idle. There are tails only if `whole_tiles` is a whole number of waves.
struct StreamK {
  static constexpr bool kSharesTiles = true, kGrouped = false;
  Raster raster;
  int k_tiles;
  int whole_tiles, splits, head, tail_workers, finishers;

  CODEGEN_HOST_DEVICE int shared_tiles() const { return raster.tiles() - whole_tiles; }
  CODEGEN_HOST_DEVICE int shared_index(int tile) const { return tile - whole_tiles; }

  CODEGEN_HOST_DEVICE Work work(int worker, int workers, int step) const {
    const int item = worker + step * workers;
    if (item < whole_tiles) return {item, 0, k_tiles, -1};

    const unsigned piece = item - whole_tiles, shared = shared_tiles();
    if (piece < shared * splits) {
      // Part 0 comes last, because it is the one that collects the others.
      const int back = quotient(piece, shared), part = splits - 1 - back;
      const Shares cuts(head, splits);
      return {whole_tiles + int(piece - back * shared), cuts.begin(part), cuts.begin(part + 1) - cuts.begin(part),
              part};
    }

    const unsigned tail_worker = worker - shared * splits, tail = k_tiles - head;
    if (tail_worker >= unsigned(tail_workers)) return {};
    const Shares tails(shared * tail, tail_workers);
    const int first = tails.begin(tail_worker), last = tails.begin(tail_worker + 1);
    const int tile = first / tail + piece / workers, start = tile * tail;
    if (start >= last) return {};
    const int begin = first > start ? first - start : 0, end = last - start < int(tail) ? last - start : tail;
    return {whole_tiles + tile, head + begin, end - begin, splits + int(tail_worker) - tails.owner(start)};
  }

  CODEGEN_HOST_DEVICE SharedTile shared_tile(int tile) const {
    const int index = tile - whole_tiles, tail = k_tiles - head;
    if (tail_workers == 0) return {index, splits, splits, 0, finishers};
    // Along the tails either the tile or the worker advances, so their sum never repeats.
    const Shares tails(shared_tiles() * tail, tail_workers);
    const int first = tails.owner(index * tail), last = tails.owner((index + 1) * tail - 1);
    return {index, splits + last - first + 1, splits, shared_tiles() * splits + index + first, finishers};
  }
};

}  // namespace codegen
