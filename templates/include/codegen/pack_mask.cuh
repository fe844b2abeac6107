// Packs an attention mask's booleans into bits.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/int64.cuh>

namespace codegen::pack_mask {

constexpr int kThreads = 256;

struct Booleans {
  const void* data;
  int64_t batch_stride, head_stride, row_stride, column_stride;
  int heads, rows, columns;
  int keys;     // that each stands for
  int aligned;  // each stands for one, and rows are contiguous from a multiple of 16 bytes
};

// Four bytes become four bits.
__device__ __forceinline__ unsigned bits_of(unsigned bytes) { return (__vsetne4(bytes, 0) * 0x01020408) >> 24; }

// `bits` is dense, with `words` for each row. Correct for any number of blocks.
__device__ __forceinline__ void run(const Booleans& in, unsigned* bits, int words, int count) {
  wait_for_inputs();
  release_next_kernel();
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < count; item += gridDim.x * kThreads) {
    const unsigned first = item % words * 32, line = item / words, matrix = line / in.rows;
    const char* row = static_cast<const char*>(in.data) + matrix / in.heads * in.batch_stride +
                      matrix % in.heads * in.head_stride + line % in.rows * in.row_stride;
    unsigned word = 0;
    if (in.aligned && first + 32 <= in.columns) {
      const uint4 halves[] = {reinterpret_cast<const uint4*>(row + first)[0],
                              reinterpret_cast<const uint4*>(row + first)[1]};
      for (int i = 0; i < 8; ++i) word |= bits_of((&halves[i / 4].x)[i % 4]) << 4 * i;
    } else {
      for (int i = 0; i < 32; ++i)
        word |= unsigned(row[min((first + i) / in.keys, in.columns - 1) * in.column_stride] != 0) << i;
    }
    bits[item] = word;
  }
}

}  // namespace codegen::pack_mask
