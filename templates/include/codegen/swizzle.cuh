// How tiles lie in shared memory: in slabs whose rows are up to 128 contiguous bytes, swizzled as TMA does it.
#pragma once

#include <codegen/prelude.cuh>

namespace codegen {

// The swizzle spans one row, and `slab` starts where its pattern does.
template <class T, int RowBytes>
__device__ T& swizzled(void* slab, int row, int byte) {
  const int offset = row * RowBytes + byte;
  return *reinterpret_cast<T*>(static_cast<char*>(slab) + (offset ^ (offset >> 3 & (RowBytes - 16))));
}

}  // namespace codegen
