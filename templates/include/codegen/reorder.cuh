// Copies 16-bit activations with their columns in the order that a quantized weight keeps its rows in. A checkpoint
// with activation order scatters each group along K, and its rows were sorted by group when it was packed.
#pragma once

#include <codegen/dependency.cuh>
#include <codegen/grouped.hpp>

namespace codegen::reorder {

using int64_t = long long;

constexpr int kThreads = 256;

// Which weight each row is multiplied by: as a grouped product's table says, or else `count` in turn, `span` rows each.
struct Owners {
  const Band* table;
  const int* entries;
  int height;
  int rows, span, count;
};

// A block takes a row at a time. Correct for any number of blocks.
__device__ __forceinline__ void run(const RoutedRows& source, const Owners& owners, const int* orders, int depth,
                                    unsigned short* target, int64_t target_stride) {
  wait_for_inputs();
  release_next_kernel();
  const int64_t items = owners.table ? int64_t(*owners.entries) * owners.height : owners.rows;
  for (int64_t item = blockIdx.x; item < items; item += gridDim.x) {
    int row = item, owner = row / owners.span % owners.count;
    if (owners.table) {
      const Band band = owners.table[item / owners.height];
      row = band.row + item - int64_t(band.first) * owners.height, owner = max(band.group, 0);
      if (row >= band.end) continue;
    }
    const char* start = source.order ? source[row] : static_cast<const char*>(source.data) + row * source.stride;
    const int* order = orders + int64_t(owner) * depth;
#pragma unroll 4
    for (int k = threadIdx.x; k < depth; k += kThreads) {
      target[row * target_stride + k] = reinterpret_cast<const unsigned short*>(start)[order[k]];
    }
  }
}

}  // namespace codegen::reorder
