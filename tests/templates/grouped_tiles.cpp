// Lists the pieces of a grouped product as its workers take them.
#include <codegen/grouped.hpp>

#include <vector>

using namespace codegen;

struct Piece {
  GroupTile tile;
  int k_begin, k_count, slot;
};

extern "C" int list_pieces(const int* ends, int groups, int height, int tiles_n, int k_tiles, int workers, int most_splits,
                           int sorted, Piece* pieces) {
  std::vector<Band> table(ends[groups - 1] / height + groups);
  int entries = 0, count = 0;
  for (int group = 0, begin = 0; group < groups; begin = ends[group++]) {
    list_group(table.data(), entries, group, begin, ends[group], height);
    entries += entries_for(ends[group] - begin, height);
  }
  const Grouped<true> scheduler{table.data(), &entries, height, tiles_n, k_tiles, workers, most_splits, sorted};
  for (int worker = 0; worker < workers; ++worker) {
    for (int step = 0;; ++step) {
      const Work work = scheduler.work(worker, workers, step);
      if (work.k_count == 0) break;
      const int slot = work.part < 0 ? -1 : scheduler.shared_tile(work.tile).slot(work.part);
      pieces[count++] = {scheduler.place(work.tile), work.k_begin, work.k_count, slot};
    }
  }
  return count;
}
