// Copies attention's V from fp8 to fp16, once, for a call in which many tiles of queries would each widen it.
#pragma once

#include <cuda_fp8.h>

#include <codegen/dependency.cuh>
#include <codegen/int64.cuh>

namespace codegen::widen {

constexpr int kThreads = 256, kPerThread = 4;

// [batch, head, key, column]. A vector is 8 columns, and the strides count those.
struct Heads {
  const uint2* data;
  int64_t batch_stride, head_stride, key_stride;
  int batches, heads, keys, vectors;
};

__device__ __forceinline__ unsigned widened(unsigned pair, bool e5m2) {
  const __half2_raw wide = __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3);
  return e5m2 ? __byte_perm(pair, 0, 0x1404) : wide.x | unsigned(wide.y) << 16;
}

// The target is dense.
__device__ __forceinline__ void run(const Heads& v, bool e5m2, uint4* target) {
  wait_for_inputs();
  release_next_kernel();
  const int down = kThreads / v.vectors, line = threadIdx.x / v.vectors, vector = threadIdx.x % v.vectors;
  const unsigned parts = (v.keys - 1) / (kPerThread * down) + 1;
  if (line >= down) return;
  for (unsigned part = blockIdx.x; part < parts * v.heads * v.batches; part += gridDim.x) {
    const unsigned matrix = part / parts, first = part % parts * kPerThread * down + line;
    const uint2* source = v.data + matrix / v.heads * v.batch_stride + matrix % v.heads * v.head_stride + vector;
    uint2 held[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) held[i] = source[min(first + i * down, v.keys - 1) * v.key_stride];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const uint2 x = held[i];
      if (first + i * down >= v.keys) break;
      target[(int64_t(matrix) * v.keys + first + i * down) * v.vectors + vector] = {
          widened(x.x, e5m2), widened(x.x >> 16, e5m2), widened(x.y, e5m2), widened(x.y >> 16, e5m2)};
    }
  }
}

}  // namespace codegen::widen
