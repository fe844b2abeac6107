// Lists the blocks of keys that a mask leaves to each tile of queries.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/mask_bits.cuh>

namespace codegen::list_blocks {

constexpr int kThreads = 512;

struct Tiles {
  int batches, heads, tiles;  // each is 1 where the mask repeats
  int queries, tile_queries, block_words;
};

// A block of threads takes a tile, and its blocks of keys kThreads at a time. Correct for any number of blocks.
__device__ __forceinline__ void run(const MaskBits& bits, const BlockLists& lists, const Tiles& in) {
  enum { kSome = 1, kNotAll = 2 };
  __shared__ int seen[kThreads], of_warps[kThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  wait_for_inputs();
  release_next_kernel();
  for (unsigned item = blockIdx.x; item < in.batches * in.heads * in.tiles; item += gridDim.x) {
    const int tile = item % in.tiles, head = item / in.tiles % in.heads, batch = item / in.tiles / in.heads;
    const int top = tile * in.tile_queries / bits.queries;
    const int rows = (min((tile + 1) * in.tile_queries, in.queries) - 1) / bits.queries + 1 - top;
    int *ranks = lists.data + lists.start(batch, head, tile), *entries = ranks + lists.blocks + 1, listed = 0;
    for (int first = 0; first < lists.blocks; first += kThreads) {
      const int count = min(lists.blocks - first, kThreads), words = count * in.block_words;
      seen[threadIdx.x] = 0;
      __syncthreads();
      for (int word = threadIdx.x; word < words; word += kThreads) {
        unsigned any = 0, all = ~0u;
#pragma unroll 16
        for (int row = top; row < top + rows; ++row) {
          const unsigned own = bits.word(bits.row(batch, head, row), first * in.block_words + word);
          any |= own, all &= own;
        }
        atomicOr(&seen[word / in.block_words], (any ? kSome : 0) | (~all ? kNotAll : 0));
      }
      __syncthreads();
      const int own = seen[threadIdx.x];
      const unsigned in_warp = __ballot_sync(~0u, own & kSome);
      if (lane == 0) of_warps[warp] = __popc(in_warp);
      __syncthreads();
      int rank = listed + __popc(in_warp & (1u << lane) - 1);
      for (int i = 0; i < kThreads / 32; ++i) rank += i < warp ? of_warps[i] : 0, listed += of_warps[i];
      const int block = first + threadIdx.x;
      if (block < lists.blocks) ranks[block] = rank;
      if (own & kSome) entries[rank] = block * in.block_words * 32 + (own & kNotAll ? BlockLists::kPartly : 0);
    }
    if (threadIdx.x == 0) ranks[lists.blocks] = listed;
  }
}

}  // namespace codegen::list_blocks
