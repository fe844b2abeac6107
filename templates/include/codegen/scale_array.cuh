// A caller's array of scales, whose type and strides are only known at run time.
#pragma once

#include <codegen/prelude.cuh>

namespace codegen {

struct Scales {
  enum { kFp16, kBf16, kFp32, kE8m0, kAbsent };  // an absent one is not loaded, and is some finite number
  const void* data;
  int type;
  int64_t batch_stride;  // in bytes, as the next two are
  int stride, k_stride;
  int64_t reciprocal;  // of the rows or columns that share a scale, with `fraction` bits after the point
  int fraction;
  int shift;  // the log of the stages that share one

  __device__ int block_of(unsigned position) const { return uint64_t(position) * unsigned(reciprocal) >> fraction; }

  __device__ const char* at(int batch, int stage) const {
    return static_cast<const char*>(data) + batch * batch_stride + int64_t(stage >> shift) * k_stride;
  }

  // The conversion is left to `value`, so that nothing waits for the loads. Each width has a branch of its own: a load
  // that is only predicated off would still wait for the one before it into the same register.
  template <int Count>
  __device__ void load(const char* start, const int (&indices)[Count], uint32_t (&bits)[Count]) const {
    const auto load_as = [&](auto word) {
      CUTE_UNROLL
      for (int i = 0; i < Count; ++i)
        bits[i] = *reinterpret_cast<const decltype(word)*>(start + int64_t(indices[i]) * stride);
    };
    if (type == kFp32) {
      load_as(uint32_t{});
    } else if (type == kE8m0) {
      load_as(uint8_t{});
    } else if (type != kAbsent) {
      load_as(uint16_t{});
    }
  }

  __device__ float value(uint32_t bits) const {
    // The least e8m0 is subnormal in fp32, and the greatest is NaN.
    const uint32_t power = bits << 23 | (bits == 0 || bits == 255) << 22;
    const float wide = __uint_as_float(type == kFp32 ? bits : type == kBf16 ? bits << 16 : power);
    return type == kFp16 ? __half2float(__ushort_as_half(bits)) : wide;
  }

  // One that does not change along K.
  __device__ float read(int batch, int index) const {
    uint32_t bits[1] = {};
    load(at(batch, 0), {index}, bits);
    return value(bits[0]);
  }
};

}  // namespace codegen
