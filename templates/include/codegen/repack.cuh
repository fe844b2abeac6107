// Copies a batch of matrices from any strides to any others: how an array that TMA cannot address, or that
// has the wrong layout, reaches a kernel.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/int64.cuh>

namespace codegen::repack {

constexpr int kThreads = 256;
constexpr int kBatchAxes = 3;
constexpr int kPerThread = 16;

// In elements.
struct Strides {
  int64_t row, column, batch[kBatchAxes];
};

// Columns are the axis along which the target is densest.
struct Extents {
  int rows, columns, batch[kBatchAxes];
};

// Reads and writes along the same axis. A warp moves 32 adjacent columns at a time.
template <class Word>
struct Straight {
  static constexpr int kRows = kPerThread, kColumns = kThreads;

  static __device__ void copy(const Word* source, const Strides& from, Word* target, const Strides& to, int rows,
                              int columns) {
    if (threadIdx.x >= columns) return;
    source += threadIdx.x * from.column;
    target += threadIdx.x * to.column;
    Word held[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row < rows) held[row] = source[row * from.row];
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row < rows) target[row * to.row] = held[row];
    }
  }
};

// Reads along rows and writes along columns, turning the tile in shared memory.
template <class Word>
struct Turned {
  static constexpr int kRows = 64, kColumns = 64;

  static __device__ void copy(const Word* source, const Strides& from, Word* target, const Strides& to, int rows,
                              int columns) {
    __shared__ Word tile[kColumns][kRows + 4 / sizeof(Word)];  // padded by one bank
    const int fast = threadIdx.x % 64, first = threadIdx.x / 64;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int column = first + 4 * i;
      if (fast < rows && column < columns) tile[column][fast] = source[fast * from.row + column * from.column];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int row = first + 4 * i;
      if (fast < columns && row < rows) target[row * to.row + fast * to.column] = tile[fast][row];
    }
    __syncthreads();
  }
};

// Correct for any number of blocks.
template <class Tile, class Word>
__device__ void copy_tiles(const Word* source, const Strides& from, Word* target, const Strides& to,
                           const Extents& extents) {
  const unsigned across = (extents.columns - 1) / Tile::kColumns + 1, down = (extents.rows - 1) / Tile::kRows + 1;
  const unsigned tiles = across * down * extents.batch[0] * extents.batch[1] * extents.batch[2];
  for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int column = tile % across * Tile::kColumns, row = tile / across % down * Tile::kRows;
    int64_t read = row * from.row + column * from.column, write = row * to.row + column * to.column;
    unsigned batch = tile / across / down;
#pragma unroll
    for (int axis = kBatchAxes - 1; axis >= 0; --axis) {
      if (batch == 0) break;
      read += batch % extents.batch[axis] * from.batch[axis];
      write += batch % extents.batch[axis] * to.batch[axis];
      batch /= extents.batch[axis];
    }
    Tile::copy(source + read, from, target + write, to, extents.rows - row, extents.columns - column);
  }
}

template <class Word>
__device__ void copy_words(const void* source, const Strides& from, void* target, const Strides& to,
                           const Extents& extents) {
  const auto* read = static_cast<const Word*>(source);
  auto* write = static_cast<Word*>(target);
  if (from.row != 0 && llabs(from.row) < llabs(from.column)) {
    copy_tiles<Turned<Word>>(read, from, write, to, extents);
  } else {
    copy_tiles<Straight<Word>>(read, from, write, to, extents);
  }
}

__device__ __forceinline__ void run(int element_bytes, const Extents& extents, const void* source, const Strides& from,
                                    void* target, const Strides& to) {
  wait_for_inputs();
  release_next_kernel();
  if (element_bytes == 1) {
    copy_words<unsigned char>(source, from, target, to, extents);
  } else if (element_bytes == 2) {
    copy_words<unsigned short>(source, from, target, to, extents);
  } else {
    copy_words<unsigned>(source, from, target, to, extents);
  }
}

}  // namespace codegen::repack
