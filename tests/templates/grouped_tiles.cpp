// Lists the pieces of a grouped product as its workers' blocks take them.
#include <codegen/grouped.hpp>

#include <vector>

using namespace codegen;

struct Piece {
  GroupTile tile;
  int k_begin, k_count, slot;
};

template <int Abreast>
int walk(const Grouped<true, Abreast>& scheduler, Piece* pieces) {
  int count = 0;
  for (int worker = 0; worker < scheduler.workers; ++worker) {
    for (int step = 0;; ++step) {
      const Work work = scheduler.work(worker, scheduler.workers, step);
      if (work.k_count == 0) break;
      const int slot = work.part < 0 ? -1 : scheduler.shared_tile(work.tile).slot(work.part);
      for (int block = 0; block < Abreast; ++block)
        pieces[count++] = {scheduler.place(work.tile, block), work.k_begin, work.k_count, slot};
    }
  }
  return count;
}

// The last group is that of the rows that belong to none.
extern "C" int list_pieces(const int* ends, int groups, int height, int tiles_n, int k_tiles, int workers, int most_splits,
                           int sorted, int abreast, Piece* pieces) {
  std::vector<Band> table(ends[groups - 1] / height + groups);
  int entries = 0;
  for (int group = 0, begin = 0; group < groups; begin = ends[group++]) {
    list_group(table.data(), entries, group + 1 < groups ? group : -1, begin, ends[group], height);
    entries += entries_for(ends[group] - begin, height);
  }
  const auto walk_by = [&](auto scheduler) {
    scheduler = {table.data(), &entries, height, tiles_n, k_tiles, workers, most_splits, sorted};
    return walk(scheduler, pieces);
  };
  if (abreast == 1) return walk_by(Grouped<true, 1>{});
  return abreast == 2 ? walk_by(Grouped<true, 2>{}) : walk_by(Grouped<true, 7>{});
}
