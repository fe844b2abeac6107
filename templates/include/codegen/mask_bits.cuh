// An attention mask as bits, and as lists of the blocks of keys that each tile of queries sees.
#pragma once

#include <codegen/int64.cuh>

namespace codegen {

// [batch][head][row][word], with a bit for each key. An axis that repeats has stride 0.
struct MaskBits {
  const unsigned* data;
  int64_t batch_stride, head_stride, row_stride;
  int last_word;
  int queries;  // that share a row

  __device__ const unsigned* row(int batch, int head, int index) const {
    return data + batch * batch_stride + head * head_stride + index * row_stride;
  }

  // Any bits will do beyond the keys.
  __device__ unsigned word(const unsigned* row, int index) const { return row[min(index, last_word)]; }
};

// A tile has `blocks + 1` ranks, which count the listed blocks before each block, and then room for `blocks` entries.
// An entry is a block's first key.
struct BlockLists {
  static constexpr int kPartly = 1;  // is added to it if some of the block is hidden

  int* data;
  int batch_stride, head_stride, tile_stride;
  int blocks;

  __device__ int start(int batch, int head, int tile) const {
    return batch * batch_stride + head * head_stride + tile * tile_stride;
  }
};

}  // namespace codegen
