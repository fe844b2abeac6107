// Copies an image or a filter, of any strides and type, to 16-bit elements whose channels are padded with zeros.
#pragma once

#include <codegen/dependency.cuh>
//
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace codegen::pad_channels {

using int64_t = long long;

constexpr int kThreads = 256;
constexpr int kAxes = 4;  // besides the channels
constexpr int kRun = 4;   // the channels that a thread writes together

enum class Type { kFp16, kBf16, kFp32 };

struct Axis {
  int extent;
  int64_t source_stride, target_stride;
};

struct Channels {
  int count, padded;
  int64_t source_stride;
};

__device__ __forceinline__ float read(const void* data, Type type, int64_t index) {
  if (type == Type::kFp32) return static_cast<const float*>(data)[index];
  const unsigned short bits = static_cast<const unsigned short*>(data)[index];
  return type == Type::kFp16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(unsigned(bits) << 16);
}

__device__ __forceinline__ unsigned narrow(float value, Type type) {
  return type == Type::kFp16 ? __half_as_ushort(__float2half_rn(value))
                             : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

// Correct for any number of blocks. The last axis is walked fastest, and those of extent 1 come first.
__device__ __forceinline__ void run(const void* source, Type from, void* target, Type to, const Channels& channels,
                                    const Axis (&axes)[kAxes]) {
  wait_for_inputs();
  release_next_kernel();
  const unsigned runs = channels.padded / kRun;
  const unsigned items = runs * axes[0].extent * axes[1].extent * axes[2].extent * axes[3].extent;
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < items; item += gridDim.x * kThreads) {
    unsigned rest = item / runs;
    const int channel = (item - rest * runs) * kRun;
    int64_t read_at = 0, write_at = channel;
#pragma unroll
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      const bool outermost = axis == 0 || axes[axis - 1].extent == 1;
      const unsigned index = outermost ? rest : rest % axes[axis].extent;
      read_at += index * axes[axis].source_stride;
      write_at += index * axes[axis].target_stride;
      if (outermost) break;
      rest /= axes[axis].extent;
    }
    float values[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] =
          channel + i < channels.count ? read(source, from, read_at + (channel + i) * channels.source_stride) : 0.0f;
    }
    static_cast<uint2*>(target)[write_at / kRun] = {narrow(values[0], to) | narrow(values[1], to) << 16,
                                                    narrow(values[2], to) | narrow(values[3], to) << 16};
  }
}

}  // namespace codegen::pad_channels
