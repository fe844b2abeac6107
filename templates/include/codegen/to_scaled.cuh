// Turns a matrix into 8-bit values, and a scale for each block of them.
//
// A team, which is a warp or the whole block of threads, takes one block of elements: it finds the greatest magnitude,
// and then reads the elements again, from a cache, to divide them. Either half may be left to another launch.
#pragma once

#include <cuda_fp8.h>

#include <codegen/any_type.cuh>
#include <codegen/dependency.cuh>

namespace codegen::to_scaled {

constexpr int kThreads = 256;

struct Matrices {
  void* data;
  int type;
  int64_t batch_stride, row_stride, column_stride;

  __device__ int64_t at(int batch, int row, int column) const {
    return batch * batch_stride + row * row_stride + column * column_stride;
  }
};

struct Blocks {
  int batches, rows, columns;
  int height, width;  // of a block
  int team;           // its threads
  int in_runs;        // a block's rows are whole runs, which are aligned in `x` and in `values`
  int shared_rows;    // if not 0, the scales are given, and this many rows of blocks have the same
  float limit;        // the magnitude that a block's greatest is given
};

enum { kE8m0 = AnyType::kFp32 + 1 };  // a type of scales
enum { kE4m3, kE5m2, kInt8 };         // and those of values

// With NaN greater than all else.
__device__ __forceinline__ unsigned magnitude(float x) { return __float_as_uint(x) & 0x7FFFFFFF; }

// The least that the type holds, of those that are not below `wanted` and not zero.
__device__ __forceinline__ float round_scale(float wanted, int type) {
  const unsigned bits = max(magnitude(wanted), 0x00800000u), dropped = type == kE8m0 ? 0x007FFFFF : 0xFFFF;
  if (type == AnyType::kFp32 || bits >= 0x7F800000) return __uint_as_float(bits);
  if (type == AnyType::kFp16) return __half2float(__float2half_ru(__uint_as_float(bits)));
  return __uint_as_float(bits + dropped & ~dropped);
}

__device__ __forceinline__ unsigned narrow(float x, float y, int type) {
  const auto clamped = [](float z) { return max(-127, min(__float2int_rn(z), 127)) & 0xFF; };
  if (type == kInt8) return clamped(x) | clamped(y) << 8;
  return __nv_cvt_float2_to_fp8x2({x, y}, __NV_SATFINITE, type == kE4m3 ? __NV_E4M3 : __NV_E5M2);
}

__device__ __forceinline__ unsigned greatest_in_team(unsigned own, int team) {
  __shared__ unsigned of_warps[kThreads / 32];
  own = __reduce_max_sync(~0u, own);
  if (team == 32) return own;
  __syncthreads();  // the last block's have been read
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  return __reduce_max_sync(~0u, of_warps[threadIdx.x % (kThreads / 32)]);
}

// Correct for any number of blocks. `values` may be absent.
__device__ __forceinline__ void run(const Matrices& x, const Matrices& values, const Matrices& scales,
                                    const Blocks& in) {
  wait_for_inputs();
  release_next_kernel();
  const unsigned across = max(in.columns - 1, 0) / in.width + 1, down = max(in.rows - 1, 0) / in.height + 1;
  const unsigned teams = in.team == 32 ? kThreads / 32 : 1, member = threadIdx.x & (in.team - 1);
  const AnyType source{x.type};
  for (unsigned item = blockIdx.x * teams + (in.team == 32) * (threadIdx.x / 32); item < across * down * in.batches;
       item += gridDim.x * teams) {
    const unsigned line = item / across, batch = line / down, i = line - batch * down, j = item - line * across;
    const int top = i * in.height, left = j * in.width, height = min(in.height, in.rows - top);
    const unsigned steps = min(in.width, in.columns - left) / (in.in_runs ? kRun : 1);
    const auto for_each_run = [&](auto visit) {
      for (unsigned index = member; index < height * steps; index += in.team) {
        const unsigned below = height > 1 ? index / steps : 0;
        const int row = top + below, column = left + (index - below * steps) * (in.in_runs ? kRun : 1);
        const int64_t at = x.at(batch, row, column);
        visit(in.in_runs ? source.read_run(x.data, at) : Run{source.read(x.data, at)}, row, column);
      }
    };

    float scale;
    if (in.shared_rows) {
      const int64_t at = scales.at(batch, i / in.shared_rows, j);
      scale = scales.type == kE8m0 ? __uint_as_float(static_cast<const unsigned char*>(scales.data)[at] << 23)
                                   : AnyType{scales.type}.read(scales.data, at);
    } else {
      unsigned peak = 0;
      for_each_run([&](const Run& run, int, int) {
        for (float element : run.values) peak = max(peak, magnitude(element));
      });
      scale = round_scale(__uint_as_float(greatest_in_team(peak, in.team)) / in.limit, scales.type);
      const int64_t at = scales.at(batch, i, j);
      if (member == 0 && scales.type == kE8m0) static_cast<char*>(scales.data)[at] = __float_as_uint(scale) >> 23;
      if (member == 0 && scales.type != kE8m0) AnyType{scales.type}.write(scales.data, at, scale);
    }
    if (!values.data) continue;
    for_each_run([&](const Run& run, int row, int column) {
      const auto pair = [&](int first) {
        return narrow(run.values[first] / scale, run.values[first + 1] / scale, values.type);
      };
      char* target = static_cast<char*>(values.data) + values.at(batch, row, column);
      if (in.in_runs) *reinterpret_cast<unsigned*>(target) = pair(0) | pair(2) << 16;
      if (!in.in_runs) *target = pair(0);
    });
  }
}

}  // namespace codegen::to_scaled
