// TMA loads of Q, K and V. A whole warp makes each call.
#pragma once

#include <codegen/attention/scheduler.hpp>
#include <codegen/sm90/descriptors.cuh>
#include <codegen/sm90/ring.cuh>

namespace codegen::sm90 {

using attention::Piece;

struct HeadMatrix {
  const TensorMap *block, *run;  // boxes of a whole tile's rows, and of `PagedRuns::run` rows
  int by_batch, by_head;         // 0 where one matrix serves them all
};

struct PagedRuns : attention::Pages {
  int run;  // keys that are always adjacent in memory: it divides both a page and a block

  // Whether a block that has these keys is loaded in one box. Each run takes the loader some hundreds of cycles.
  __device__ bool one_box(int keys, int block_keys) const { return !table.data && 4 * keys >= 3 * block_keys; }
};

// A tile of Rows rows, each of Width contiguous elements, in slabs that are Inner wide.
template <class Element_, int Rows, int Width, int Inner>
struct Slabs {
  using Element = Element_;
  static constexpr int kRows = Rows, kWidth = Width, kInner = Inner, kElements = Rows * Width;
  static constexpr int kRowBytes = Width * sizeof(Element), kSlabRowBytes = Inner * sizeof(Element);
  static_assert(Width % Inner == 0);

  // One box for each slab, to the rows from `row` on. Columns beyond the matrix become zeros.
  static __device__ void copy(const TensorMap* map, Barrier& full, Element* tile, int row, int x, int y, int z, int w,
                              bool read_once = false) {
    CUTE_UNROLL
    for (int column = 0; column < Width; column += Inner) {
      cute::SM90_TMA_LOAD_4D::copy(map, reinterpret_cast<uint64_t*>(&full), cache_hint(read_once),
                                   tile + column * Rows + row * Inner, x + column, y, z, w);
    }
  }
};

template <class Q, class K, class V>
constexpr bool has_boxes(const int (&tile)[2], const int (&boxes)[3]) {
  return tile[0] == Q::kRows && tile[1] == K::kRows && boxes[0] == Q::kInner && boxes[1] == K::kInner &&
         boxes[2] == V::kInner;
}

// The map's axes are (column, head, query, batch), so one box interleaves the heads of a pack. It has `rows` rows.
template <class Tile>
__device__ void load_queries(const HeadMatrix& q, int rows, const Piece& piece, const Claim& claim,
                             typename Tile::Element* tile) {
  const int head = piece.head * q.by_head, query = piece.q.begin + piece.query, batch = piece.batch * q.by_batch;
  if (!claim.leads_copy(rows * Tile::kRowBytes)) return;
  Tile::copy(q.block, claim.full, tile, 0, 0, head, query, batch);
}

// A block of K, or of row-major V: a row for each key.
template <class Element, int Keys, int Width, int Inner>
struct RowPerKey : Slabs<Element, Keys, Width, Inner> {
  using Tile = Slabs<Element, Keys, Width, Inner>;
  static constexpr bool kRowPerKey = true;

  // Unless it is one box, runs beyond the sequence are left out: they may have no page, and TMA is slow to write zeros.
  static __device__ void load(const HeadMatrix& x, const PagedRuns& pages, const Piece& piece, int key,
                              const Claim& claim, Element* tile) {
    const int keys = uniform(::min(Keys, piece.k.length - key)), head = piece.kv_head * x.by_head;
    const bool decoding = piece.q.length == 1;
    if (pages.one_box(keys, Keys)) {
      const int position = piece.k.begin + key, matrix = piece.batch * x.by_batch;
      if (!claim.leads_copy(Keys * Tile::kRowBytes)) return;
      return Tile::copy(x.block, claim.full, tile, 0, 0, position, head, matrix, decoding);
    }
    int entry = unsigned(key) / pages.size, position = piece.k.begin + key - entry * pages.size;
    const attention::Indices table = pages.of(piece.batch);
    const auto page = [&] {
      const int number = table[entry++];
      return pages.in_pool(number) ? number * x.by_batch : -1;  // which TMA fills with zeros
    };
    int matrix = pages.table.data ? page() : piece.batch * x.by_batch;
    if (!claim.leads_copy(attention::count_of(keys, pages.run) * pages.run * Tile::kRowBytes)) return;
    CUTE_NO_UNROLL
    for (int row = 0; row < keys; row += pages.run, position += pages.run) {
      if (pages.table.data && position == pages.size) position = 0, matrix = page();
      Tile::copy(x.run, claim.full, tile, row, 0, position, head, matrix, decoding);
    }
  }

  // The same, with a lane for each run. One lane that looks up small pages in turn is slower than memory brings fp8.
  // For a single run, or many slabs, `load` is quicker.
  static __device__ void load_by_lanes(const HeadMatrix& x, const PagedRuns& pages, const Piece& piece, int key,
                                       const Claim& claim, Element* tile) {
    if (!pages.table.data || pages.run == Keys) return load(x, pages, piece, key, claim, tile);
    const int keys = ::min(Keys, piece.k.length - key);
    claim.leads_copy(attention::count_of(keys, pages.run) * pages.run * Tile::kRowBytes);
    CUTE_NO_UNROLL
    for (int row = lane_index() * pages.run; row < keys; row += 32 * pages.run) {
      const int entry = unsigned(key + row) / pages.size, page = pages.of(piece.batch)[entry];
      Tile::copy(x.run, claim.full, tile, row, 0, piece.k.begin + key + row - entry * pages.size,
                 piece.kv_head * x.by_head, pages.in_pool(page) ? page * x.by_batch : -1, piece.q.length == 1);
    }
    __syncwarp();
  }

  static __device__ void clear(int begin, int end, Element* tile) {
    constexpr int kRowVectors = Tile::kSlabRowBytes / 16;
    CUTE_NO_UNROLL
    for (int vector = begin * kRowVectors + lane_index(); vector < end * kRowVectors; vector += 32) {
      CUTE_UNROLL
      for (int column = 0; column < Width; column += Inner) reinterpret_cast<uint4*>(tile + column * Keys)[vector] = {};
    }
  }
};

// A block of column-major V. It is never paged or packed, because a box must start on 16 bytes.
template <class Element, int Keys, int Height, int Inner>
struct ColumnPerKey : Slabs<Element, Height, Keys, Inner> {
  using Tile = Slabs<Element, Height, Keys, Inner>;
  static constexpr bool kRowPerKey = false;

  static __device__ void load(const HeadMatrix& x, const PagedRuns&, const Piece& piece, int key, const Claim& claim,
                              Element* tile) {
    const int head = piece.kv_head * x.by_head, matrix = piece.batch * x.by_batch;
    if (!claim.leads_copy(Height * Tile::kRowBytes)) return;
    Tile::copy(x.block, claim.full, tile, 0, key, 0, head, matrix);
  }

  static __device__ void clear(int begin, int end, Element* tile) {
    CUTE_NO_UNROLL
    for (unsigned column = begin + lane_index(); column < end; column += 32) {
      Element* slab = tile + column / Inner * Inner * Height;
#pragma unroll 8
      for (int row = 0; row < Height; ++row) {
        swizzled<Element, Tile::kSlabRowBytes>(slab, row, column % Inner * sizeof(Element)) = Element{};
      }
    }
  }
};

// Loads blocks of V with zeros in the place of the keys that are not live. Only a piece's first block can start before
// the live keys, and only its last can end after them.
template <class V>
class LiveLoader {
 public:
  // `landed` says that a block which has keys to clear has arrived.
  __device__ LiveLoader(const PagedRuns& pages, const attention::Problem& problem, Barrier& landed)
      : pages_(pages), keys_(problem.keys), landed_(landed) {}

  __device__ void load(const HeadMatrix& v, const Piece& piece, int key, const Claim& claim,
                       typename V::Element* tile) {
    constexpr int kKeys = V::kRowPerKey ? V::kRows : V::kWidth;
    const int begin = uniform(::max(piece.live_begin(), key) - key);
    const int end = uniform(::min(piece.live_end() - key, kKeys));
    // Where V itself ends with the live keys, TMA fills the rest of their run with zeros. The other rows can then be
    // cleared first, and the next block need not wait for this one to land.
    const bool ends = V::kRowPerKey && !keys_.vary() && !pages_.table.data && key + end == keys_.extent;
    const bool clean = begin == 0 && (end == kKeys || ends);
    if (clean && end < kKeys && !pages_.one_box(end, kKeys)) {
      claim.acquire();
      V::clear(attention::count_of(end, pages_.run) * pages_.run, kKeys, tile);
      cutlass::arch::fence_view_async_shared();
      __syncwarp();
    }
    V::load(v, pages_, piece, key, {claim.empty, claim.phase, clean ? claim.full : landed_}, tile);
    if (clean) return;
    landed_.wait(phase_);
    phase_ ^= 1;
    V::clear(0, begin, tile);
    V::clear(end, kKeys, tile);
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (cute::elect_one_sync()) claim.full.arrive();
  }

 private:
  const PagedRuns& pages_;
  const attention::Sequences& keys_;
  Barrier& landed_;
  int phase_ = 0;
};

}  // namespace codegen::sm90
