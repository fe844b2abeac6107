// One warp draws a block's pieces of attention, and queues them in shared memory for all the others.
#pragma once

#include <codegen/attention/tickets.cuh>
#include <codegen/sm90/attention_loads.cuh>

namespace codegen::sm90 {

// A whole warp makes each call but the first.
template <int Keys, class Mask>
class PieceQueue {
  using Scheduler = attention::Scheduler<Keys, attention::Warp>;
  static constexpr int kQueued = 4;
  using Queue = Ring<kQueued, true>;

 public:
  __device__ void init(int reading_warps) {
    queue_.init(reading_warps);
    wanted_.init(1);
  }

  // By the dealer, before the kernel's inputs are ready.
  __device__ void find_first(const attention::Schedule& schedule) {
    if (schedule.problem.ragged()) return;
    Scheduler scheduler(schedule.problem, schedule.division, gridDim.x);
    if (blockIdx.x < scheduler.tickets()) pieces_[0] = scheduler(blockIdx.x);
  }

  // A ticket is drawn as late as the loads allow, so that it goes to the block that will really be free first.
  __device__ void deal(const attention::Schedule& schedule, const Mask& mask) {
    Scheduler scheduler(schedule.problem, schedule.division, gridDim.x);
    one_wave_ = scheduler.tickets() <= gridDim.x;
    typename Queue::State state;
    for (int ticket = blockIdx.x;; ticket = attention::next_ticket(schedule, scheduler.tickets(), ticket)) {
      Barrier& full = queue_.acquire(state);
      Piece& piece = pieces_[state.index()];
      const bool finished = ticket >= scheduler.tickets();
      if (finished) {
        piece.queries = 0;
      } else if (ticket != blockIdx.x || schedule.problem.ragged()) {
        piece = scheduler(ticket);  // every lane writes the same
      }
      __syncwarp();
      if (finished || uniform(piece.part < piece.parts)) {
        if constexpr (Mask::kListed) {
          if (!finished && lane_index() == 0) mask.select(piece, schedule.problem.tile_queries);
        }
        full.arrive();
        if (finished) return;
        if (!schedule.in_turn) wanted_.wait(state.count() % 2);
        ++state;
      }
    }
  }

  // Whether no block has a second piece.
  __device__ bool one_wave() const { return uniform(one_wave_); }

  template <class Work>
  __device__ void for_each(Work work) {
    for (typename Queue::State state;; ++state) {
      queue_.wait(state);
      const Piece& piece = pieces_[state.index()];
      if (uniform(piece.queries) == 0) return;
      work(piece);
      __syncwarp();
      queue_.release(state);
    }
  }

  // With `work(piece, key)`. Unless the blocks take pieces in turn, one loader `asks` the dealer for each next one.
  template <class Work>
  __device__ void for_each_block(const Mask& mask, bool asks, Work work) {
    for_each([&](const Piece& piece) {
      const int blocks = uniform(piece.blocks);
      if (asks && blocks == 0 && cute::elect_one_sync()) wanted_.arrive();
      CUTE_NO_UNROLL
      for (int block = 0; block < blocks; ++block) {
        if (asks && block == ::max(blocks - 2, 0) && cute::elect_one_sync()) wanted_.arrive();
        work(piece, mask.key_at(piece.key + block * Mask::kStep));
      }
    });
  }

  // Loads the queries of each piece that has keys.
  template <class Q, int Stages>
  __device__ void load_queries(const HeadMatrix& q, int rows, Ring<Stages>& ring,
                               typename Q::Element (&tiles)[Stages][Q::kElements]) {
    typename Ring<Stages>::State state;
    for_each([&](const Piece& piece) {
      if (uniform(piece.blocks) == 0) return;
      sm90::load_queries<Q>(q, rows, piece, ring.claim(state), tiles[state.index()]);
      ++state;
    });
  }

 private:
  Piece pieces_[kQueued];
  int one_wave_;
  Queue queue_;
  Barrier wanted_;
};

}  // namespace codegen::sm90
