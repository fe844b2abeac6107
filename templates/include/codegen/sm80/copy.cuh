// cp.async, in the two forms that the loads need.
#pragma once

#include <codegen/prelude.cuh>
//
#include <cutlass/arch/memory.h>

namespace codegen::sm80 {

using cutlass::arch::cp_async_fence;
using cutlass::arch::cp_async_wait;

// 16 bytes, or nothing. This form is one instruction, and the other several.
__device__ __forceinline__ void copy_if(void* target, const char* source, bool wanted) {
  cutlass::arch::cp_async<16, cutlass::arch::CacheOperation::Global>(target, source, wanted);
}

// As much of 16 bytes as a row has `left`, and then zeros. CUTLASS's own copies all or none.
__device__ __forceinline__ void copy_rest(void* target, const char* source, int left) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(cute::cast_smem_ptr_to_uint(target)),
               "l"(source), "r"(::max(0, ::min(left, 16))));
}

}  // namespace codegen::sm80
