// Attention's backward pass in five products. There are only tiles of keys, and each also gives its term of the
// gradient of every block of queries that it sees. The tiles of a sequence add their terms in order, through scratch,
// so the bits repeat: the first stores, the next ones add, and the last takes the sum and writes the gradient.
//
// Tiles are drawn by ticket, and one waits only for an earlier ticket. So the block that it waits for has started.
#pragma once

#include <codegen/attention_backward/work.cuh>

namespace codegen::attention::backward {

struct Chains {
  float4* sums;  // for each block of queries
  int* words;    // zeros: the count of tickets, and then how many tiles have passed each half of each block
  int slots;     // the blocks of one head, in all the sequences
  int abreast;   // heads whose tiles take the tickets in turn, which gives each tile a lead on the next

  __device__ int* passed(int half) const { return words + 1 + half; }

  // As `Tiles` numbers them. The heads that make no whole group go first.
  __device__ int tile_of(const Share& share, int ticket) const {
    const int few = share.count / share.tiles % abreast, width = ticket < few * share.tiles ? few : abreast;
    const int rest = ticket < few * share.tiles ? ticket : (ticket - few * share.tiles) % (abreast * share.tiles);
    return ticket - rest + rest % width * share.tiles + rest / width;
  }
};

// A tile's place in the chain of one block.
struct Link {
  static constexpr int kNoMoreBlocks = -1, kNoMoreTiles = -2;

  int slot;      // or one of those
  int place;     // of the tile in its sequence
  bool follows;  // an earlier tile has a term
  bool last;
};

// Goes backwards through the queries, since under a causal mask every tile then starts at the same block and only ends
// sooner than the one that it follows. For the same reason the heads of a group are the inner loop.
template <int Rows, int BlockRows>
class ChainWalk {
 public:
  __device__ ChainWalk(const Problem& problem, const Tile& tile, bool follows)
      : reach_(problem.window, tile, tile.first, tile.live) {
    const int next = tile.first + Rows;
    end_of_previous_ = follows ? Reach<BlockRows>(problem.window, tile, tile.first - Rows, Rows).end : 0;
    begin_of_next_ = next < tile.k.length ? Reach<BlockRows>(problem.window, tile, next, 1).begin : reach_.end;
    first_ = count_of(reach_.end, BlockRows) * BlockRows - BlockRows;
  }

  __device__ bool done() const { return first_ < reach_.begin || reach_.end <= reach_.begin; }

  __device__ Block block(const Problem& problem, const Tile& tile) const {
    return {tile.head * problem.group + member_, first_, tile.live < Rows || reach_.hides_some(first_)};
  }

  __device__ Link link(const Problem& problem, const Chains& chains, const Tile& tile) const {
    const int start = problem.queries.starts.data ? tile.q.begin / BlockRows + tile.batch
                                                  : tile.batch * count_of(problem.queries.extent, BlockRows);
    const int slot = block(problem, tile).head * chains.slots + start + first_ / BlockRows;
    return {slot, tile.first / Rows, first_ < end_of_previous_, first_ < begin_of_next_};
  }

  __device__ void advance(const Problem& problem) {
    if (++member_ == problem.group) member_ = 0, first_ -= BlockRows;
  }

 private:
  Reach<BlockRows> reach_;
  int end_of_previous_, begin_of_next_, first_, member_ = 0;
};

}  // namespace codegen::attention::backward
