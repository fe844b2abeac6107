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

  template <int BlockRows>
  __device__ int slot_of(const Problem& problem, const Tile& tile, const Block& block) const {
    const int start = problem.queries.starts.data ? tile.q.begin / BlockRows + tile.batch
                                                  : tile.batch * count_of(problem.queries.extent, BlockRows);
    return block.head * slots + start + block.first / BlockRows;
  }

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
  int place;     // of the tile in its sequence, or under a mask among those that the block sees
  bool follows;  // an earlier tile has a term
  bool last;
};

// Goes backwards through the queries, since under a causal mask every tile then starts at the same block and only ends
// sooner than the one that it follows. For the same reason the heads of a group are the inner loop.
template <int Rows, int BlockRows>
class ChainWalk {
 public:
  __device__ ChainWalk(const Problem& problem, const Tile& tile, bool follows, const NoMask& = {})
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
    const int slot = chains.slot_of<BlockRows>(problem, tile, block(problem, tile));
    return {slot, tile.first / Rows, first_ < end_of_previous_, first_ < begin_of_next_};
  }

  __device__ void advance(const Problem& problem, const Tile&) {
    if (++member_ == problem.group) member_ = 0, first_ -= BlockRows;
  }

 private:
  Reach<BlockRows> reach_;
  int end_of_previous_, begin_of_next_, first_, member_ = 0;
};

// The same order under a mask, whose lists are for a block of queries by a tile of keys. A chain passes over the tiles
// that its block does not see. The whole warp walks, and looks at 32 blocks at a time.
template <int Rows, int BlockRows>
class MaskedChainWalk {
 public:
  // Tiles of a packed batch that do not follow each other have no chain to wait in.
  __device__ MaskedChainWalk(const Problem& problem, const Tile& tile, bool follows, const Mask& mask)
      : reach_(problem.window, tile, tile.first, tile.live), lists_(mask.lists), follows_(follows) {
    advance(problem, tile);
  }

  __device__ bool done() const { return !seen_; }

  __device__ Block block(const Problem& problem, const Tile& tile) const {
    Block block = at(problem, tile, step_ + __ffs(seen_) - 1);
    const int* ranks = ranks_of(tile, block);
    const bool partly = ranks[lists_.blocks + 1 + ranks[tile.first / Rows]] & BlockLists::kPartly;
    block.partly = partly || tile.live < Rows || reach_.hides_some(block.first);
    return block;
  }

  __device__ Link link(const Problem& problem, const Chains& chains, const Tile& tile) const {
    const Block block = at(problem, tile, step_ + __ffs(seen_) - 1);
    const int *ranks = ranks_of(tile, block), own = ranks[tile.first / Rows];
    const int place = own - ranks[::max(block.first + tile.shift - problem.window.left, 0) / Rows];
    return {chains.slot_of<BlockRows>(problem, tile, block), place, follows_ && place > 0,
            ranks[count_of(end_of_keys(problem, tile, block), Rows)] == own + 1};
  }

  __device__ void advance(const Problem& problem, const Tile& tile) {
    const int blocks = reach_.end > reach_.begin ? count_of(reach_.end - reach_.begin, BlockRows) : 0;
    for (seen_ &= seen_ - 1; !seen_ && (step_ += 32) < blocks * problem.group;) {
      const int step = step_ + lane_index();
      const Block block = at(problem, tile, step);
      const int* ranks = ranks_of(tile, block) + tile.first / Rows;
      const bool reaches = step < blocks * problem.group && tile.first < end_of_keys(problem, tile, block);
      seen_ = __ballot_sync(~0u, reaches && ranks[1] > ranks[0]);
    }
  }

 private:
  __device__ Block at(const Problem& problem, const Tile& tile, unsigned step) const {
    const int back = step / problem.group, member = step - back * problem.group;
    return {tile.head * problem.group + member, (count_of(reach_.end, BlockRows) - 1 - back) * BlockRows};
  }

  __device__ const int* ranks_of(const Tile& tile, const Block& block) const {
    return lists_.data + lists_.start(tile.batch, block.head, block.first / BlockRows);
  }

  // That the window lets the block see.
  static __device__ int end_of_keys(const Problem& problem, const Tile& tile, const Block& block) {
    return clamped(block.first + BlockRows + tile.shift + problem.window.right, 0, tile.k.length);
  }

  Reach<BlockRows> reach_;
  const BlockLists& lists_;
  bool follows_;
  int step_ = -32;     // of the first of the 32
  unsigned seen_ = 0;  // those of them that are still to come
};

}  // namespace codegen::attention::backward
