// Turns each query's list of keys into a mask's bits.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/int64.cuh>

namespace codegen::mark_keys {

constexpr int kThreads = 256;

struct KeyLists {
  const void* data;
  int64_t batch_stride, query_stride, stride;
  int wide;  // the elements are int64
  int queries, length;

  __device__ int64_t at(int row, int place) const {
    const int64_t index = row / queries * batch_stride + row % queries * query_stride + place * stride;
    return wide ? static_cast<const int64_t*>(data)[index] : static_cast<const int*>(data)[index];
  }
};

// `bits` is dense, with `words` for each row, and `count` in all. Correct for any number of blocks.
__device__ __forceinline__ void run(const KeyLists& in, unsigned* bits, int words, int count) {
  wait_for_inputs();
  release_next_kernel();
  for (unsigned row = blockIdx.x; row < count / words; row += gridDim.x) {
    unsigned* own = bits + row * words;
    for (int word = threadIdx.x; word < words; word += kThreads) own[word] = 0;
    __syncthreads();
    for (int place = threadIdx.x; place < in.length; place += kThreads) {
      const int64_t key = in.at(row, place);
      if (key >= 0 && key / 32 < words) atomicOr(own + key / 32, 1u << key % 32);
    }
  }
}

}  // namespace codegen::mark_keys
