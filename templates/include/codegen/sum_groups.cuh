// Prepares fp8 activations for 4-bit codes, as `nibbles.cuh` wants them: sums each group of each row, and copies the
// row with its columns in the codes' order.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/row_owners.cuh>
#include <codegen/scale_array.cuh>
#include <codegen/two_terms.cuh>
//
#include <cutlass/numeric_conversion.h>

namespace codegen::sum_groups {

constexpr int kThreads = 128, kPart = 32;  // a thread takes one part of a row

struct Columns {
  const int* orders;  // of each matrix's rows, if the weight has them sorted by group
  int depth, padded;  // zeros fill a row out to whole stages
  int group_parts;
  int e5m2;
};

struct Targets {
  uint4* rows;
  TwoTerms* sums;  // [group][row]
  float* scales;   // [row], which is absent unless the rows are routed and have scales
  int pitch;
};

struct alignas(16) Part {
  uint32_t words[kPart / 4];

  __device__ Part(const uint8_t* row, const int* order, int first, int depth) {
    if (!order && first + kPart <= depth && reinterpret_cast<uint64_t>(row) % 16 == 0) {
      *this = reinterpret_cast<const Part&>(row[first]);
      return;
    }
    CUTE_UNROLL
    for (int i = 0; i < kPart; ++i) {
      const uint32_t byte = first + i < depth ? row[order ? order[first + i] : first + i] : 0;
      words[i / 4] = i % 4 ? words[i / 4] | byte << i % 4 * 8 : byte;
    }
  }

  template <class Element>
  __device__ float sum() const {
    float total = 0;
    CUTE_UNROLL
    for (const uint32_t& word : words) {
      const auto values = cutlass::NumericArrayConverter<float, Element, 4>{}(
          reinterpret_cast<const cutlass::Array<Element, 4>&>(word));
      total += values[0] + values[1] + values[2] + values[3];
    }
    return total;
  }

  // Each word takes a pair of columns from the first 16 and the same pair from the second, in turn.
  __device__ uint4 interleaved(int half) const {
    const auto word = [&](int i) { return __byte_perm(words[i / 2], words[4 + i / 2], i % 2 ? 0x7362 : 0x5140); };
    return {word(4 * half), word(4 * half + 1), word(4 * half + 2), word(4 * half + 3)};
  }
};

__device__ __forceinline__ void run(const RoutedRows& source, const Owners& owners, const Columns& columns,
                                    const Scales& scales, const Targets& targets) {
  wait_for_inputs();
  release_next_kernel();
  const int parts = columns.padded / kPart;
  owners.for_each_row([&](int row, int owner) {
    const auto* start = reinterpret_cast<const uint8_t*>(source.start(row));
    const int* order = columns.orders ? columns.orders + int64_t(owner) * columns.depth : nullptr;
    // Whole warps go round, for the shuffles.
    for (int index = threadIdx.x; index - threadIdx.x % 32 < parts; index += kThreads) {
      const Part part(start, order, index * kPart, columns.depth);
      float sum = columns.e5m2 ? part.sum<cutlass::float_e5m2_t>() : part.sum<cutlass::float_e4m3_t>();
      for (int step = 1; step < columns.group_parts; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
      if (index >= parts) continue;
      uint4* target = targets.rows + 2 * (int64_t(row) * parts + index);
      target[0] = part.interleaved(0), target[1] = part.interleaved(1);
      if (index % columns.group_parts == 0) {
        targets.sums[int64_t(index / columns.group_parts) * targets.pitch + row] = TwoTerms::of(sum);
      }
    }
    if (targets.scales && threadIdx.x == 0) {
      targets.scales[row] = scales.read(0, scales.block_of(source.source(row)));
    }
  });
}

}  // namespace codegen::sum_groups
