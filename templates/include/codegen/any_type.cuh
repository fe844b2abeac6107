// Reads and writes elements whose type is only known at run time, so that one helper kernel serves them all.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <codegen/int64.cuh>

namespace codegen {

constexpr int kRun = 4;

struct alignas(16) Run {
  float values[kRun];
};

// A run starts on a multiple of its size.
struct AnyType {
  enum { kFp16, kBf16, kFp32 };
  int code;

  __device__ float read(const void* data, int64_t index) const {
    return code == kFp32 ? static_cast<const float*>(data)[index]
                         : widen(static_cast<const unsigned short*>(data)[index]);
  }

  __device__ void write(void* data, int64_t index, float value) const {
    if (code == kFp32) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<unsigned short*>(data)[index] = narrow(value);
    }
  }

  __device__ Run read_run(const void* data, int64_t index) const {
    if (code == kFp32) return static_cast<const Run*>(data)[size_t(index) / kRun];
    const uint2 bits = static_cast<const uint2*>(data)[size_t(index) / kRun];
    return {{widen(bits.x), widen(bits.x >> 16), widen(bits.y), widen(bits.y >> 16)}};
  }

  __device__ void write_run(void* data, int64_t index, const Run& run) const {
    const float (&x)[kRun] = run.values;
    if (code == kFp32) {
      static_cast<Run*>(data)[size_t(index) / kRun] = run;
    } else {
      static_cast<uint2*>(data)[size_t(index) / kRun] = {narrow(x[0]) | narrow(x[1]) << 16, narrow(x[2]) | narrow(x[3])
                                                                                                               << 16};
    }
  }

  __device__ float widen(unsigned short bits) const {
    return code == kFp16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(unsigned(bits) << 16);
  }

  __device__ unsigned narrow(float value) const {
    return code == kFp16 ? __half_as_ushort(__float2half_rn(value)) : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
};

}  // namespace codegen
