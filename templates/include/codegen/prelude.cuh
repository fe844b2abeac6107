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
using cute::uint16_t;
using cute::uint32_t;
using cute::uint64_t;
using cutlass::bfloat16_t;
using cutlass::half_t;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

}  // namespace codegen
