// For a helper that prepares the rows of A: which of a quantized weight's matrices each is multiplied by.
#pragma once

#include <codegen/grouped.hpp>
#include <codegen/int64.cuh>

namespace codegen {

// As a grouped product's table says, or else `count` in turn, `span` rows each.
struct Owners {
  const Band* table;
  const int* entries;
  int height;
  int rows, span, count;

  // With `visit(row, matrix)`. A block takes a row at a time, and there may be any number of blocks.
  template <class Visit>
  __device__ void for_each_row(Visit visit) const {
    const int64_t items = table ? int64_t(*entries) * height : rows;
    for (int64_t item = blockIdx.x; item < items; item += gridDim.x) {
      int row = item, owner = row / span % count;
      if (table) {
        const Band band = table[item / height];
        row = band.row + item - int64_t(band.first) * height, owner = max(band.group, 0);
        if (row >= band.end) continue;
      }
      visit(row, owner);
    }
  }
};

}  // namespace codegen
