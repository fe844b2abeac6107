// Lists the tiles of a grouped product as its workers take them: (group, first row, end of the group, column).
#include <codegen/grouped.hpp>

#include <vector>

using namespace codegen;

extern "C" int list_tiles(const int* ends, int groups, int height, int tiles_n, int workers, GroupTile* tiles) {
  std::vector<Band> table(ends[groups - 1] / height + groups);
  int entries = 0, count = 0;
  for (int group = 0, begin = 0; group < groups; begin = ends[group++]) {
    list_group(table.data(), entries, group, begin, ends[group], height);
    entries += entries_for(ends[group] - begin, height);
  }
  const Grouped scheduler{table.data(), &entries, height, tiles_n, 1};
  for (int worker = 0; worker < workers; ++worker) {
    for (int step = 0; scheduler.work(worker, workers, step).k_count; ++step) {
      tiles[count++] = scheduler.place(scheduler.work(worker, workers, step).tile);
    }
  }
  return count;
}
