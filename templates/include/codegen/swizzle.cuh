// How tiles lie in shared memory: in slabs whose rows are up to 128 contiguous bytes, swizzled as TMA does it.
#pragma once

#include <codegen/prelude.cuh>

namespace codegen {

// Of an offset in a slab. It spans one row, and repeats every 8 rows.
template <int RowBytes>
__device__ int swizzle(int offset) {
  return offset ^ (offset >> 3 & (RowBytes - 16));
}

template <class T, int RowBytes>
__device__ T& swizzled(void* slab, int row, int byte) {
  return *reinterpret_cast<T*>(static_cast<char*>(slab) + swizzle<RowBytes>(row * RowBytes + byte));
}

}  // namespace codegen
