// The schedule of a grouped product, whose groups' sizes only the device knows. The routing kernel writes a table with
// an entry for each row of tiles, and the product's workers take the tiles in turn.
// This is plain C++, so the same code runs in kernels and in tests on the CPU.
#pragma once

#include <codegen/scheduler.hpp>

namespace codegen {

// A group's rows of tiles go in bands, which are walked column by column so that they share the group's weights in L2.
// Every row of a band has the same entry.
struct alignas(16) Band {
  static constexpr int kRows = 8;  // of tiles, at most

  int group;     // -1 for the rows that belong to none
  int first;     // its first entry
  int row, end;  // where the band starts, and where its group ends
};

CODEGEN_HOST_DEVICE int entries_for(unsigned rows, unsigned height) { return (rows + height - 1) / height; }

// Writes a group's entries, from `first` on.
CODEGEN_HOST_DEVICE void list_group(Band* table, int first, int group, int begin, int end, int height) {
  for (int index = 0; index < entries_for(end - begin, height); ++index) {
    const int start = index / Band::kRows * Band::kRows;
    table[first + index] = {group, first + start, begin + start * height, end};
  }
}

// A row's place in the order is its token's times `picks`, plus its pick's, all times `repeats`, plus its repeat.
struct RoutedRows {
  const int* order;  // absent if the rows are in order
  const void* data;
  long long stride;  // in bytes
  int picks, repeats;

  CODEGEN_HOST_DEVICE const char* operator[](int position) const {
    const unsigned row = order[position], token = row / (picks * repeats);
    return static_cast<const char*>(data) + (token * repeats + row % repeats) * stride;
  }
};

struct GroupTile {
  int group, row, end, n;
};

struct Grouped {
  static constexpr bool kSharesTiles = false, kGrouped = true;
  const Band* table;
  const int* entries;
  int height, tiles_n, k_tiles;  // a tile here is the cluster's

  // The rows of no group are only cleared, for which one iteration is enough.
  CODEGEN_HOST_DEVICE Work work(int worker, int workers, int step) const {
    const unsigned tile = worker + step * workers, entry = tile / tiles_n;
    return {int(tile), 0, entry >= unsigned(*entries) ? 0 : table[entry].group < 0 ? 1 : k_tiles, -1};
  }

  CODEGEN_HOST_DEVICE GroupTile place(unsigned tile) const {
    const Band band = table[tile / tiles_n];
    const unsigned left = entries_for(band.end - band.row, height), rows = left < Band::kRows ? left : Band::kRows;
    const unsigned in_band = tile - band.first * tiles_n, n = in_band / rows;
    return {band.group, band.row + int(in_band - n * rows) * height, band.end, int(n)};
  }
};

}  // namespace codegen
