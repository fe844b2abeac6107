// The schedule of a grouped product, whose groups' sizes only the device knows. The routing kernel writes a table with
// an entry for each row of tiles, and the product's workers take the tiles in turn.
// This is plain C++, so the same code runs in kernels and in tests on the CPU.
#pragma once

#include <codegen/scheduler.hpp>

namespace codegen {

// A group's rows of tiles go in bands, which are walked column by column so that they share the group's weights in L2.
// Every row of a band has the same entry.
struct alignas(16) Band {
  // A wave of the largest tiles is square at about this height, and so reads the least.
  static constexpr unsigned kRows = 2048;

  short group;    // -1 for the rows that belong to none
  short entries;  // its count
  int first;      // its first entry
  int row, end;   // where the band starts, and where its group ends
};

CODEGEN_HOST_DEVICE int entries_for(unsigned rows, unsigned height) { return (rows + height - 1) / height; }

// The entries of the next band, when a group has `left` more. Each band reads all of the weights, so none is short.
CODEGEN_HOST_DEVICE int band_entries(unsigned left, unsigned height) {
  const unsigned usual = entries_for(Band::kRows, height), bands = (left + usual / 2) / usual;
  return bands ? entries_for(left, bands) : left;
}

// Writes a group's entries, from `first` on.
CODEGEN_HOST_DEVICE void list_group(Band* table, int first, int group, int begin, int end, int height) {
  CODEGEN_NO_UNROLL
  for (int start = 0, entries = entries_for(end - begin, height); start < entries;) {
    const Band band{short(group), short(band_entries(entries - start, height)), first + start, begin + start * height,
                    end};
    CODEGEN_NO_UNROLL
    for (int count = band.entries; count > 0; --count) table[first + start++] = band;
  }
}

// A row's place in the order is its token's times `picks`, plus its pick's, all times `repeats`, plus its repeat.
struct RoutedRows {
  const int* order;  // absent if the rows are in order
  const void* data;
  long long stride;  // in bytes
  int picks, repeats;

  CODEGEN_HOST_DEVICE unsigned source(int position) const {
    const unsigned row = order[position], token = row / (picks * repeats);
    return token * repeats + row % repeats;
  }

  CODEGEN_HOST_DEVICE const char* operator[](int position) const {
    return static_cast<const char*>(data) + source(position) * stride;
  }

  CODEGEN_HOST_DEVICE const char* start(int position) const {
    return static_cast<const char*>(data) + (order ? source(position) : position) * stride;
  }

  // Of the row at a position, or of the last before `end`.
  CODEGEN_HOST_DEVICE int source(int position, int end) const {
    position = position < end ? position : end - 1;
    return order ? source(position) : position;
  }
};

// How many of a cluster's blocks along M, at its start and at its end, need other weights than this one does.
struct Strangers {
  int before, after;
};

struct GroupTile {
  int group, row, end, n;
  Strangers strangers;
};

// A worker's tile is Abreast of the listed ones in a row, one for each of its blocks along M. So none of them idles for
// a small group. With Cuts, the tiles of a last wave that would leave most workers idle are cut along K into equal
// parts.
template <bool Cuts, int Abreast>
struct Grouped {
  static constexpr bool kSharesTiles = Cuts, kGrouped = true;
  const Band* table;
  const int* entries;
  int height, tiles_n, k_tiles;  // of the listed tiles
  int workers, most_splits;
  // Sorted rows land in a different tile on each run. To round alike on all, they are cut in every tile or in none.
  int sorted;

  struct Cut {
    unsigned whole, shared, splits;
  };

  CODEGEN_HOST_DEVICE Cut cut() const {
    const unsigned tiles = entries_for(*entries * tiles_n, Abreast);
    if (!Cuts || (sorted && tiles > unsigned(workers))) return {tiles, 0, 1};
    const unsigned last = tiles % workers, room = last ? workers / last : 1;
    const unsigned splits = room < unsigned(most_splits) ? room : most_splits;
    return splits > 1 ? Cut{tiles - last, last, splits} : Cut{tiles, 0, 1};
  }

  // The rows of no group are only cleared, for which one iteration is enough. A part is always a worker's last work.
  CODEGEN_HOST_DEVICE Work work(int worker, int, int step) const {
    const auto [whole, shared, splits] = cut();
    const unsigned item = worker + step * workers, piece = item - whole;
    if (item < whole) return {int(item), 0, cleared(item) ? 1 : k_tiles, -1};
    if (piece >= shared * splits) return {};
    const int tile = whole + piece % shared, part = splits - 1 - piece / shared;
    if (cleared(tile)) return {tile, 0, part == 0, -1};
    const Shares cuts(k_tiles, splits);
    return {tile, cuts.begin(part), cuts.begin(part + 1) - cuts.begin(part), part};
  }

  CODEGEN_HOST_DEVICE int shared_index(int tile) const { return tile - cut().whole; }

  CODEGEN_HOST_DEVICE SharedTile shared_tile(int tile) const {
    const auto [whole, shared, splits] = cut();
    return {tile - int(whole), int(splits), int(splits), 0, splits > 2 ? int(splits) : 1};
  }

  // Those rows are listed last, so the first block's tile speaks for all.
  CODEGEN_HOST_DEVICE bool cleared(unsigned tile) const { return table[tile * Abreast / tiles_n].group < 0; }

  // A block for which the list has run out gets no rows.
  CODEGEN_HOST_DEVICE GroupTile place(unsigned tile, int block) const {
    const unsigned listed = tile * Abreast + block;
    const int entry = listed / tiles_n, later = Abreast - 1 - block;
    if (Abreast > 1 && entry >= *entries) {
      const int end = table[*entries - 1].end;
      return {-1, end, end, 0, {block, later}};
    }
    const Band band = table[entry];
    const unsigned in_band = listed - band.first * tiles_n, n = quotient(in_band, band.entries);
    const int above = in_band - n * band.entries, below = band.entries - 1 - above;
    const Strangers strangers{block > above ? block - above : 0, later > below ? later - below : 0};
    return {band.group, band.row + above * height, band.end, int(n), Abreast > 1 ? strangers : Strangers{}};
  }
};

}  // namespace codegen
