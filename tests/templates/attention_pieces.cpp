// Lists every piece that attention's scheduler gives, in the order of their tickets.
#include <codegen/attention/scheduler.hpp>

using namespace codegen::attention;

struct OneLane {
  static constexpr int kCount = 1;

  static int index() { return 0; }
  static int first_with(bool condition) { return condition ? 0 : -1; }
  static float divide(float x, float y) { return x / y; }
  template <class T>
  static T from(int, T value) { return value; }
  template <class T>
  static T running_sum(T value) { return value; }
};

// Returns the number of tickets. `n` holds the sizes in the order in which they are read here.
extern "C" int list_pieces(const int* n, const int* starts, const int* lengths, Piece* pieces, int room) {
  const Problem problem{n[0], n[1], n[2], n[3], n[4], {n[5], {starts, 1, 0}, {}}, {n[6], {}, {lengths, 1, 0}}, {n[7], n[8], n[9]}};
  const Division division{n[10], n[11], n[12], n[13]};
  Scheduler<64, OneLane> scheduler(problem, division, n[14]);
  for (int ticket = 0; ticket < least(room, scheduler.tickets()); ++ticket) pieces[ticket] = scheduler(ticket);
  return scheduler.tickets();
}

extern "C" int read_index(const int* data, int stride, int wide, int index) { return Indices{data, stride, wide}[index]; }
