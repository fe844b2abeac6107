// Loads from global memory to registers. They are volatile, so that all of a step's start before its first product.
#pragma once

#include <codegen/prelude.cuh>

namespace codegen::unstaged {

// What is read only once should be the first to leave L2, as `sm90/descriptors.cuh` explains.
__device__ __forceinline__ uint64_t cache_policy(bool read_once) {
  uint64_t first, usual;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  return read_once ? first : usual;
}

// Each gives zeros unless it is `wanted`.
__device__ __forceinline__ uint4 load_vector(const char* source, bool wanted, uint64_t policy) {
  uint4 x{};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %6; }"
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
               : "l"(source), "r"(int(wanted)), "l"(policy));
  return x;
}

__device__ __forceinline__ uint32_t load_element(const char* source, bool wanted) {
  uint32_t x = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
               : "+r"(x)
               : "l"(source), "r"(int(wanted)));
  return x;
}

}  // namespace codegen::unstaged
