// Walks the real scheduler as every worker would, and checks that each K iteration of each tile is done exactly once.
// g++ builds this for the CPU, and NVRTC for the GPU.
#include <codegen/scheduler.hpp>

// The fields of runtime.schedule.Schedule, then its `slots`.
struct Case {
  int workers, tiles_m, tiles_n, batches, band, along_n, k_tiles, whole_tiles, splits, head, tail_workers, finishers;
  int slots;

  CODEGEN_HOST_DEVICE codegen::StreamK scheduler() const {
    return {{tiles_m, tiles_n, batches, band, along_n}, k_tiles, whole_tiles, splits, head, tail_workers, finishers};
  }
};

enum Fault { kNone, kBadTile, kBadRange, kBadSlot, kSlotReused, kGapOrOverlap, kTileCount, kNotDataParallel };

// `memory` holds an int for each tile and two for each slot.
CODEGEN_HOST_DEVICE Fault check(const Case& c, int* memory) {
  const codegen::StreamK scheduler = c.scheduler();
  const codegen::DataParallel plain{scheduler.raster, c.k_tiles};
  const int tiles = c.tiles_m * c.tiles_n * c.batches;
  int *done = memory, *begins = done + tiles, *ends = begins + c.slots;
  for (int i = 0; i < tiles + 2 * c.slots; ++i) memory[i] = 0;

  for (int worker = 0; worker < c.workers; ++worker) {
    for (int step = 0;; ++step) {
      const codegen::Work work = scheduler.work(worker, c.workers, step), same = plain.work(worker, c.workers, step);
      if (c.whole_tiles == tiles && (work.k_count != same.k_count || (work.k_count && work.tile != same.tile))) {
        return kNotDataParallel;
      }
      if (work.k_count == 0) break;
      if (work.tile < 0 || work.tile >= tiles) return kBadTile;
      const codegen::TileCoord at = scheduler.raster(work.tile);
      if (at.m < 0 || at.m >= c.tiles_m || at.n < 0 || at.n >= c.tiles_n || at.batch >= c.batches) return kBadTile;
      if (work.k_begin < 0 || work.k_count < 0 || work.k_begin + work.k_count > c.k_tiles) return kBadRange;
      done[(at.batch * c.tiles_m + at.m) * c.tiles_n + at.n] += work.k_count;
      if (work.part < 0) {
        if (work.k_count != c.k_tiles) return kBadRange;
        continue;
      }
      const codegen::SharedTile shared = scheduler.shared_tile(work.tile);
      const int slot = shared.slot(work.part);
      if (work.part >= shared.parts || slot < 0 || slot >= c.slots) return kBadSlot;
      if (ends[slot]) return kSlotReused;
      begins[slot] = work.k_begin, ends[slot] = work.k_begin + work.k_count;
    }
  }

  // In the order that the reduction reads them, a tile's parts follow on from each other and end at K.
  for (int tile = c.whole_tiles; tile < tiles; ++tile) {
    const codegen::SharedTile shared = scheduler.shared_tile(tile);
    int reached = 0;
    for (int part = 0; part < shared.parts; ++part) {
      const int slot = shared.slot(part);
      if (slot >= c.slots || begins[slot] != reached || ends[slot] <= reached) return kGapOrOverlap;
      reached = ends[slot];
    }
    if (reached != c.k_tiles) return kGapOrOverlap;
  }
  for (int tile = 0; tile < tiles; ++tile) {
    if (done[tile] != c.k_tiles) return kTileCount;
  }
  return kNone;
}

#ifdef __CUDACC__
extern "C" __global__ void check_all(const Case* cases, int count, int* faults, int* memory, int ints_each) {
  const long long thread = blockIdx.x * blockDim.x + threadIdx.x;
  for (int i = thread; i < count; i += gridDim.x * blockDim.x) faults[i] = check(cases[i], memory + thread * ints_each);
}
#else
extern "C" void check_all(const Case* cases, int count, int* faults, int* memory) {
  for (int i = 0; i < count; ++i) faults[i] = check(cases[i], memory);
}

// Writes the tile's m, n and batch, then the K range.
extern "C" void describe(const Case* c, int worker, int step, int* out) {
  const codegen::Work work = c->scheduler().work(worker, c->workers, step);
  const codegen::TileCoord at = c->scheduler().raster(work.k_count ? work.tile : 0);
  out[0] = at.m, out[1] = at.n, out[2] = at.batch, out[3] = work.k_begin, out[4] = work.k_begin + work.k_count;
}
#endif
