// Quantizes weights by groups along K, in two launches: the first writes each group's scale and offset, and the second
// the codes, from those as they were stored. sm90/quantized_operand.cuh describes the layouts.
#pragma once

#include <codegen/any_type.cuh>
#include <codegen/dependency.cuh>
#include <codegen/functions.cuh>

namespace codegen::quantize {

constexpr int kThreads = 256;

struct Weights {
  const void* data;
  AnyType type;  // of the factors too
  int64_t matrix_stride, row_stride, column_stride;
  int matrices, rows, columns;

  __device__ float operator()(int matrix, int row, int column) const {
    return type.read(data, matrix * matrix_stride + row * row_stride + column * column_stride);
  }
};

struct Factors {
  void* data;  // [matrix][group][scale, offset][pitch]
  int pitch, groups, group_size;

  __device__ int64_t scale_at(int matrix, int group, int column) const {
    return (int64_t(matrix) * groups + group) * 2 * pitch + column;
  }
};

struct Codes {
  unsigned* words;  // absent in the first launch
  int slabs, bits, width;
};

// Calls visit(index, matrix, outer, inner) on [matrices][outers][inners], with any number of blocks.
template <class Visit>
__device__ void for_each(int matrices, int outers, int64_t inners, Visit visit) {
  const int64_t items = inners * outers * matrices;
  for (int64_t item = int64_t(blockIdx.x) * kThreads + threadIdx.x; item < items; item += gridDim.x * kThreads) {
    visit(item, item / inners / outers, item / inners % outers, item % inners);
  }
}

// A NaN or an infinity among a group's weights makes its scale one too.
__device__ __forceinline__ void write_factors(const Weights& w, const Factors& factors, int levels) {
  for_each(w.matrices, factors.groups, w.columns, [&](int64_t, int matrix, int group, int column) {
    const int first = group * factors.group_size, count = min(factors.group_size, w.rows - first);
    float low = fn::infinity(), high = -low;
#pragma unroll 8
    for (int row = first; row < first + count; ++row) {
      const float x = w(matrix, row, column);
      low = fn::min(low, x), high = fn::max(high, x);
    }
    const int64_t at = factors.scale_at(matrix, group, column);
    w.type.write(factors.data, at, (double(high) - low) / levels);
    w.type.write(factors.data, at + factors.pitch, low);
  });
}

// A word's codes lie within 32 rows, and so in one group.
__device__ __forceinline__ void write_codes(const Weights& w, const Factors& factors, const Codes& codes, int levels) {
  const int pairs = 16 / codes.width;
  for_each(w.matrices, codes.slabs, 16ll * w.columns, [&](int64_t index, int matrix, int slab, int64_t inner) {
    const int column = inner / 16, thread = inner / 4 % 4, first = (slab * 4 + inner % 4) * 8 * pairs + 2 * thread;
    const int64_t at = factors.scale_at(matrix, min(first / factors.group_size, factors.groups - 1), column);
    const double scale = w.type.read(factors.data, at), offset = w.type.read(factors.data, at + factors.pitch);
    // The scale may have been rounded up, which must not carry the greatest weight out of fp16's range.
    const int most = w.type.code == AnyType::kFp16 ? fmin(double(levels), (65504 - offset) / scale) : levels;
    unsigned word = 0;
    for (int i = 0; i < 2 * pairs; ++i) {
      const int row = first + i % pairs * 8 + i / pairs;
      const int code = row < w.rows && scale > 0 ? __double2int_rn((w(matrix, row, column) - offset) / scale) : 0;
      word |= unsigned(min(code, most)) << i * codes.width;
    }
    codes.words[index] = codes.width == 8 ? word ^ 0x80808080 : word;
  });
}

__device__ __forceinline__ void run(const Weights& w, const Factors& factors, const Codes& codes) {
  wait_for_inputs();
  release_next_kernel();
  const int levels = (1 << codes.bits) - 1;
  codes.words ? write_codes(w, factors, codes, levels) : write_factors(w, factors, levels);
}

}  // namespace codegen::quantize
