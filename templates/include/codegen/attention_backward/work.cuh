// How attention's backward pass is divided.
//
// A block owns a tile of queries, or one of keys, and streams the other side past it. So each gradient is summed in
// registers by one block, in one order, and no block waits for another. The price is that the weights are computed
// once for each side: seven products in place of five. `chain.cuh` has the other way.
#pragma once

#include <codegen/attention/scheduler.hpp>
#include <codegen/mask_bits.cuh>
#include <codegen/prelude.cuh>

namespace codegen::attention::backward {

// Which gradients a tile gives. Where those of K and V together would not fit in registers, they have a tile each.
enum Role { kOfQ = 1, kOfK = 2, kOfV = 4, kOfKV = kOfK | kOfV };

// The tiles of one role. It may have none.
struct Share {
  int role, tiles, count;  // `tiles` are those of one head, in one sequence unless the batch is packed
};

struct Problem {
  int batches, heads, group;
  Sequences queries, keys;
  Window window;
  Share shares[3];
};

struct Tile {
  int role, batch, head;  // of K, unless the role is kOfQ
  Span q, k;
  int first;       // in its own sequence
  int rows, live;  // it writes `rows`, and those from `live` on are zeros
  int shift;       // from a query to the key that is level with it

  __device__ const Span& own() const { return role == kOfQ ? q : k; }
  __device__ const Span& other() const { return role == kOfQ ? k : q; }
};

// Some rows of the other side.
struct Block {
  int head;  // of Q. It is -1 after a tile's last block.
  int first;
  int partly;  // some of its weights are hidden
};

template <int Rows>
class Tiles {
 public:
  static __device__ int count(const Problem& problem) {
    return problem.shares[0].count + problem.shares[1].count + problem.shares[2].count;
  }

  // The tiles of a head follow each other, since they stream the same blocks. Under a causal mask the longest are
  // first.
  static __device__ Tile at(const Problem& problem, int index) {
    Share share = problem.shares[0];
    if (index >= share.count) index -= share.count, share = problem.shares[1];
    if (index >= share.count) index -= share.count, share = problem.shares[2];
    const bool of_q = share.role == kOfQ;
    const Sequences own = of_q ? problem.queries : problem.keys;
    const int heads = of_q ? problem.heads : problem.heads / problem.group, column = index / share.tiles;
    const int place = of_q ? share.tiles - 1 - index % share.tiles : index % share.tiles;

    Tile tile{share.role, column / heads, column % heads};
    Span room{0, own.extent};
    tile.first = place * Rows;
    if (own.starts.data) {
      tile.batch = sequence_at(own, problem.batches, place);
      room.begin = start_of(own, problem.batches, tile.batch);
      room.length = start_of(own, problem.batches, tile.batch + 1) - room.begin;
      tile.first = (place - first_place(room.begin, tile.batch)) * Rows;
    }
    tile.rows = tile.first < 0 ? 0 : clamped(room.length - tile.first, 0, Rows);
    if (unsigned(tile.batch) < unsigned(problem.batches)) {
      tile.q = problem.queries(tile.batch), tile.k = problem.keys(tile.batch);
    } else {
      tile.batch = 0, tile.q = tile.k = {room.begin, 0};
    }
    tile.live = clamped(tile.own().length - tile.first, 0, tile.rows);
    tile.shift = problem.window.top_left ? 0 : tile.k.length - tile.q.length;
    return tile;
  }

  // Whether the place before this tile's holds its sequence's previous tile. Only unordered `starts` make that false.
  static __device__ bool follows(const Problem& problem, const Tile& tile, int place) {
    const Sequences& keys = problem.keys;
    return tile.first > 0 && (!keys.starts.data || sequence_at(keys, problem.batches, place - 1) == tile.batch);
  }

 private:
  // In a packed batch, the rows before the first sequence and after the last count as two more, which get zeros.
  static __device__ int start_of(const Sequences& sequences, int batches, int batch) {
    return batch < 0 ? 0 : batch > batches ? sequences.extent : clamped(sequences.starts[batch], 0, sequences.extent);
  }

  // Each sequence has a place for every tile that it could need, so no sum over the lengths is taken.
  static __device__ int first_place(int start, int batch) { return start / Rows + batch + 1; }

  static __device__ int sequence_at(const Sequences& sequences, int batches, int place) {
    int low = -1;
    for (int high = batches; low < high;) {
      const int middle = low + (high - low + 1) / 2;
      first_place(start_of(sequences, batches, middle), middle) <= place ? low = middle : high = middle - 1;
    }
    return low;
  }
};

enum Sight { kNone, kSome, kAll };

struct NoMask {
  __device__ Sight sight(int, int, Span, Span) const { return kAll; }
  __device__ bool shows(int, int, int, int) const { return true; }
};

// Its lists are for square cells, so that both sides can ask about a block.
struct Mask {
  static constexpr int kCell = 64;
  MaskBits bits;
  BlockLists lists;

  __device__ Sight sight(int batch, int head, Span queries, Span keys) const {
    bool some = false, all = true;
    for (int row = queries.begin / kCell; row * kCell < queries.begin + queries.length; ++row) {
      const int* ranks = lists.data + lists.start(batch, head, row);
      for (int column = keys.begin / kCell; column * kCell < keys.begin + keys.length; ++column) {
        const bool listed = ranks[column + 1] > ranks[column];
        some |= listed, all &= listed && !(ranks[lists.blocks + 1 + ranks[column]] & BlockLists::kPartly);
      }
    }
    return !some ? kNone : all ? kAll : kSome;
  }

  __device__ bool shows(int batch, int head, int query, int key) const {
    return bits.word(bits.row(batch, head, quotient(query, bits.queries)), key / 32) >> key % 32 & 1;
  }
};

// The blocks that the window lets some rows of a tile's sequence see.
template <int BlockRows>
struct Reach {
  int begin, end;
  int first_clear, last_clear;  // every row sees the whole of a block that starts between these

  __device__ Reach(const Window& window, const Tile& tile, int first, int rows) {
    const bool of_q = tile.role == kOfQ;
    const int before = of_q ? window.left : window.right, after = of_q ? window.right : window.left;
    const int level = first + (of_q ? tile.shift : -tile.shift), length = tile.other().length;
    begin = clamped(level - before, 0, length) / BlockRows * BlockRows;
    end = rows > 0 ? clamped(level + rows + after, 0, length) : 0;
    first_clear = level + rows - 1 - before, last_clear = least(level + after + 1, length) - BlockRows;
  }

  __device__ bool hides_some(int first) const { return first < first_clear || first > last_clear; }
};

// Goes through the blocks that a tile sees. With Everything, a tile of queries goes through all that there could be.
template <int BlockRows, bool Everything>
class Walk {
 public:
  __device__ Walk(const Problem& problem, const Tile& tile) : reach_(problem.window, tile, tile.first, tile.live) {
    const bool of_q = tile.role == kOfQ;
    if (Everything && of_q) reach_.begin = 0, reach_.end = tile.live ? problem.keys.extent : 0;
    head_ = of_q ? tile.head : tile.head * problem.group;
    last_head_ = reach_.begin >= reach_.end ? -1 : of_q ? head_ : head_ + problem.group - 1;
    next_ = reach_.begin;
  }

  template <class Mask>
  __device__ Block next(const Tile& tile, const Mask& mask) {
    while (head_ <= last_head_) {
      const Block block{head_, next_};
      if ((next_ += BlockRows) >= reach_.end) next_ = reach_.begin, ++head_;
      const Span own{tile.first, tile.live}, other{block.first, least(BlockRows, tile.other().length - block.first)};
      const bool of_q = tile.role == kOfQ;
      const Sight sight = mask.sight(tile.batch, block.head, of_q ? own : other, of_q ? other : own);
      if (sight == kNone && !(Everything && of_q)) continue;
      return {block.head, block.first, sight != kAll || reach_.hides_some(block.first)};
    }
    return {-1};
  }

 private:
  Reach<BlockRows> reach_;
  int next_, head_, last_head_;
};

}  // namespace codegen::attention::backward
