// CuTe and CUTLASS's number types, in the form that NVRTC accepts.
#pragma once

#ifdef __CUDACC_RTC__
#include <cuda/std/type_traits>
namespace std {  // NVRTC has no standard library, and CUTLASS names these two
using ::cuda::std::is_pointer_v;
using ::cuda::std::void_t;
}  // namespace std
#endif

#include <cute/tensor.hpp>

namespace codegen {

using cute::int64_t;
using cute::int8_t;
using cute::uint16_t;
using cute::uint32_t;
using cute::uint64_t;
using cutlass::bfloat16_t;
using cutlass::float_e4m3_t;
using cutlass::float_e5m2_t;
using cutlass::half_t;
using cutlass::tfloat32_t;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// For a value that the whole warp has. It shows ptxas that the warp takes the same branches, so that a mainloop can
// use uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }

}  // namespace codegen
