// Cuts attention into pieces, each some keys of one tile of queries, and numbers them in the order in which blocks
// should take them. The cuts depend on the lengths alone, so the result does not depend on who takes what.
// This is plain C++, so the same code runs in kernels and in tests on the CPU.
#pragma once

#include <codegen/scheduler.hpp>

namespace codegen::attention {

CODEGEN_HOST_DEVICE int least(int x, int y) { return x < y ? x : y; }
CODEGEN_HOST_DEVICE int clamped(int x, int low, int high) { return x < low ? low : least(x, high); }
CODEGEN_HOST_DEVICE int count_of(unsigned total, unsigned each) { return (total + each - 1) / each; }

// An array of int32 or int64. It may be absent.
struct Indices {
  const int* data;
  int stride;  // in words of 32 bits
  int wide;    // the elements are int64

  // An element beyond the range of int becomes the nearer end of that range.
  CODEGEN_HOST_DEVICE int operator[](int index) const {
    const int* words = data + (long long)index * stride;
    const int low = words[0], high = wide ? words[1] : low >> 31;
    return high == low >> 31 ? low : (high >> 31) ^ 0x7fffffff;
  }
};

// Where a paged cache keeps each sequence's keys.
struct Pages {
  Indices table;  // absent unless the cache is paged
  long long batch_stride;
  int size, count;  // of a page, and of the pool's pages

  CODEGEN_HOST_DEVICE Indices of(int batch) const {
    return {table.data + batch * batch_stride, table.stride, table.wide};
  }
  CODEGEN_HOST_DEVICE bool in_pool(int page) const { return unsigned(page) < unsigned(count); }
};

struct Span {
  int begin, length;
};

// Where each sequence lies along the queries or the keys. Whatever the device's arrays hold, it is in bounds.
struct Sequences {
  int extent;
  Indices starts, lengths;

  CODEGEN_HOST_DEVICE bool vary() const { return starts.data || lengths.data; }

  CODEGEN_HOST_DEVICE Span operator()(int batch) const {
    const int begin = starts.data ? clamped(starts[batch], 0, extent) : 0;
    const int room = (starts.data ? clamped(starts[batch + 1], begin, extent) : extent) - begin;
    return {begin, lengths.data ? clamped(lengths[batch], 0, room) : room};
  }
};

// A query sees the keys from `left` before its own position to `right` after it.
struct Window {
  int left, right;
  int top_left;  // the first query is level with the first key, rather than the last with the last
};

// A tile's rows are `tile_queries` queries, each with `pack` adjacent heads that read the same keys.
struct Problem {
  int batches, head_tiles, pack, group, tile_queries;
  Sequences queries, keys;
  Window window;

  CODEGEN_HOST_DEVICE bool ragged() const { return queries.vary() || keys.vary(); }
};

// The host's choices.
struct Division {
  int section;  // head tiles whose keys fit in L2 together
  // With lengths that the host knows, each tile after the first `whole_tiles` has `splits` tickets, and is cut into
  // parts of at most `chunk` blocks. Otherwise `chunk` is the least that is worth a cut, and `whole_tiles` is 0 unless
  // no tile may be cut.
  int whole_tiles, splits, chunk;
};

struct Piece {
  int batch, head, kv_head;
  Span q, k;           // the sequence
  int query, queries;  // this tile's; `queries` is 0 when there is no more work
  int key, blocks;     // this piece's
  int low, high;       // the tile's query t sees the sequence's keys in [low + t, high + t)
  int part, parts;     // `part` reaches `parts` for a ticket that a short tile has no use for
  int slot;            // of part 0's partial result

  // No query of the sequence sees a key outside this range. V may hold NaN there, which a weight of zero would not
  // hide, so the loaders put zeros in its place.
  CODEGEN_HOST_DEVICE int live_begin() const { return low - query; }
  CODEGEN_HOST_DEVICE int live_end() const { return least(k.length, high - query + q.length - 1); }
};

// Lanes is a warp, whose lanes each read one sequence's lengths; on the CPU it is a warp of one.
template <int BlockKeys, class Lanes>
class Scheduler {
 public:
  struct State {
    int chunk, tickets, batch, ticket, slot;
  };

  // Goes on from where another stopped.
  CODEGEN_HOST_DEVICE Scheduler(const Problem& problem, const Division& division, const State& state)
      : problem_(problem),
        division_(division),
        chunk_(state.chunk),
        tickets_(state.tickets),
        batch_(state.batch),
        ticket_(state.ticket),
        slot_(state.slot) {}

  CODEGEN_HOST_DEVICE Scheduler(const Problem& problem, const Division& division, int workers)
      : problem_(problem), division_(division), chunk_(division.chunk) {
    if (!ragged()) {
      const int tiles = problem.batches * problem.head_tiles * query_tiles(problem.queries.extent);
      tickets_ = division.whole_tiles + (tiles - division.whole_tiles) * division.splits;
      return;
    }
    // A few tiles are cut to make one wave. More make one or two if their pieces come out even. Otherwise they get two
    // pieces a worker or more, which hides their uneven lengths. The parts of all tiles that are cut number at most 4 a
    // worker, which is what the scratch holds.
    const int tiles = sum_over_batches([](Load load) { return load.tiles; });
    const float blocks = sum_over_batches([](Load load) { return float(load.tiles) * load.blocks; });
    const auto cut_into = [&](int pieces) {
      const float share = Lanes::divide(blocks, pieces);
      chunk_ = share < kLongestChunk ? 1 + int(share) : kLongestChunk;
      if (chunk_ < division.chunk) chunk_ = division.chunk;
    };
    const auto fills = [&](int pieces) {
      if (unsigned(tiles) >= pieces) return false;
      cut_into(pieces - tiles);
      const float most = Lanes::divide(1.125f * blocks, pieces);
      return tiles <= workers / 4 ||
             !sum_over_batches([&](Load load) { return int(load.blocks > most * splits_of(load)); });
    };
    if (!fills(workers) && !fills(2 * workers)) cut_into(2 * workers);
    tickets_ = sum_over_batches([&](Load load) { return load.tiles * splits_of(load); });
  }

  CODEGEN_HOST_DEVICE int tickets() const { return tickets_; }
  CODEGEN_HOST_DEVICE State state() const { return {chunk_, tickets_, batch_, ticket_, slot_}; }

  // Each call's ticket is greater than the last, and less than tickets().
  CODEGEN_HOST_DEVICE Piece operator()(int ticket) { return piece(ragged() ? find(ticket) : compute(ticket)); }

 private:
  static constexpr int kLongestChunk = 1 << 30;  // no tile has so many blocks, but a whole batch may

  struct Load {
    int tiles, blocks;  // of one sequence; no tile has more blocks
  };

  // A tile among those of `batches` sequences from `batch` on.
  struct Place {
    int batch, batches, tile, part, slot;
    bool whole;
  };

  // Whether the tickets depend on the device's lengths. Finding them then takes some microseconds.
  CODEGEN_HOST_DEVICE bool ragged() const {
    return problem_.queries.vary() || (problem_.keys.vary() && division_.whole_tiles == 0);
  }
  CODEGEN_HOST_DEVICE int query_tiles(int queries) const {
    return quotient(unsigned(queries) + problem_.tile_queries - 1, problem_.tile_queries);
  }
  CODEGEN_HOST_DEVICE int splits_of(Load load) const { return load.blocks ? count_of(load.blocks, chunk_) : 1; }

  CODEGEN_HOST_DEVICE Load load(int batch) const {
    if (batch >= problem_.batches) return {0, 0};
    const unsigned seen = unsigned(problem_.window.left) + problem_.window.right + problem_.tile_queries;
    return {problem_.head_tiles * query_tiles(problem_.queries(batch).length),
            least(count_of(problem_.keys(batch).length, BlockKeys), count_of(seen, BlockKeys) + 1)};
  }

  template <class Term>
  CODEGEN_HOST_DEVICE auto sum_over_batches(Term term) const -> decltype(term(Load{})) {
    decltype(term(Load{})) sum = 0;
    CODEGEN_NO_UNROLL
    for (int first = 0; first < problem_.batches; first += Lanes::kCount) sum += term(load(first + Lanes::index()));
    return Lanes::from(Lanes::kCount - 1, Lanes::running_sum(sum));
  }

  CODEGEN_HOST_DEVICE Place compute(int ticket) const {
    if (ticket < division_.whole_tiles) return {0, problem_.batches, ticket, 0, 0, true};
    const unsigned index = ticket - division_.whole_tiles;
    const int tile = quotient(index, division_.splits), slot = tile * division_.splits;
    return {0, problem_.batches, division_.whole_tiles + tile, int(index) - slot, slot, false};
  }

  // Sequences follow each other, and the search goes on from where the last one stopped.
  CODEGEN_HOST_DEVICE Place find(int ticket) {
    CODEGEN_NO_UNROLL
    for (;; batch_ += Lanes::kCount) {
      const Load mine = load(batch_ + Lanes::index());
      const int splits = splits_of(mine), tickets = mine.tiles * splits, slots = splits > 1 ? tickets : 0;
      const int ticket_end = ticket_ + Lanes::running_sum(tickets), slot_end = slot_ + Lanes::running_sum(slots);
      const int lane = Lanes::first_with(unsigned(ticket) < unsigned(ticket_end));
      if (lane >= 0) {
        const unsigned index = ticket - Lanes::from(lane, ticket_end - tickets), each = Lanes::from(lane, splits);
        const int tile = index / each, first = tile * each;
        return {batch_ + lane, 1, tile, int(index) - first, Lanes::from(lane, slot_end - slots) + first, each == 1};
      }
      ticket_ = Lanes::from(Lanes::kCount - 1, ticket_end);
      slot_ = Lanes::from(Lanes::kCount - 1, slot_end);
    }
  }

  // Tiles go section by section, and in each from the last queries, which see the most keys, to the first.
  // Counting backwards puts a short section first, so that a full one's many short tiles level the end.
  CODEGEN_HOST_DEVICE Piece piece(const Place& place) const {
    Piece piece;
    piece.q = problem_.queries(place.batch);
    const unsigned columns = place.batches * problem_.head_tiles, rows = query_tiles(piece.q.length);
    const unsigned section = least(division_.section, columns), back = columns * rows - 1 - place.tile;
    const unsigned first = quotient(back, section * rows) * section, width = least(section, columns - first);
    const unsigned in_section = back - first * rows, row = quotient(in_section, width);
    const unsigned column = columns - 1 - first - (in_section - row * width);
    const unsigned batch = quotient(column, problem_.head_tiles);
    piece.batch = place.batch + batch;
    piece.k = problem_.keys(piece.batch);
    piece.head = (column - batch * problem_.head_tiles) * problem_.pack;
    piece.kv_head = quotient(piece.head, problem_.group);
    piece.query = row * problem_.tile_queries;
    piece.queries = least(problem_.tile_queries, piece.q.length - piece.query);

    const int level = piece.query + (problem_.window.top_left ? 0 : piece.k.length - piece.q.length);
    piece.low = level - problem_.window.left;
    piece.high = level + problem_.window.right + 1;
    const int begin = clamped(piece.low, 0, piece.k.length);
    const int end = clamped(piece.high + piece.queries - 1, 0, piece.k.length);
    const int blocks = begin < end ? count_of(end, BlockKeys) - begin / BlockKeys : 0;

    piece.part = place.part;
    piece.parts = place.whole || blocks == 0 ? 1 : count_of(blocks, chunk_);
    piece.slot = place.slot;
    const Shares cuts(blocks, piece.parts);
    piece.key = (begin / BlockKeys + cuts.begin(place.part)) * BlockKeys;
    piece.blocks = cuts.begin(place.part + 1) - cuts.begin(place.part);
    return piece;
  }

  const Problem& problem_;
  const Division& division_;
  int chunk_, tickets_;
  int batch_ = 0, ticket_ = 0, slot_ = 0;  // the first of each that find() has not left behind
};

}  // namespace codegen::attention
