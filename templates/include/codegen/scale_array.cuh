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

  // With no branch, and with the conversion left to `value`, so that nothing waits for the load.
  __device__ uint32_t load(const char* start, int index) const {
    uint32_t bits = 0;
    asm volatile(
        "{ .reg .pred half, word, byte; .reg .b64 at; mad.wide.s32 at, %2, %3, %1;"
        " setp.le.s32 half, %4, 1; setp.eq.s32 word, %4, 2; setp.eq.s32 byte, %4, 3;"
        " @half ld.global.u16 %0, [at]; @word ld.global.u32 %0, [at]; @byte ld.global.u8 %0, [at]; }"
        : "+r"(bits)
        : "l"(start), "r"(index), "r"(stride), "r"(type));
    return bits;
  }

  __device__ float value(uint32_t bits) const {
    // The least e8m0 is subnormal in fp32, and the greatest is NaN.
    const uint32_t power = bits << 23 | (bits == 0 || bits == 255) << 22;
    const float wide = __uint_as_float(type == kFp32 ? bits : type == kBf16 ? bits << 16 : power);
    return type == kFp16 ? __half2float(__ushort_as_half(bits)) : wide;
  }
};

}  // namespace codegen
