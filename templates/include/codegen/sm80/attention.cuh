// The portable attention kernel. It is persistent, and every warp both loads and takes some rows of the tile through
// the keys. K and V arrive in turn, each while the other is multiplied. Where several blocks fit on an SM, one's
// softmax falls under the others' products.
//
// A block of keys whose scores do not fit in the registers is taken in equal parts.
#pragma once

#include <codegen/attention/dropout.cuh>
#include <codegen/attention/mask.cuh>
#include <codegen/attention/scores.cuh>
#include <codegen/attention/tickets.cuh>
#include <codegen/dependency.cuh>
#include <codegen/functions.cuh>
#include <codegen/sm80/attention_loads.cuh>
#include <codegen/sm80/attention_products.cuh>

namespace codegen::sm80 {

template <class Kernel>
class Attention {
  using Q = typename Kernel::Q;
  using K = typename Kernel::K;
  using V = typename Kernel::V;
  using Element = typename Q::Element;
  using Stored = typename K::Stored;
  using Mask = typename Kernel::Mask;
  static constexpr bool kWidens = sizeof(Stored) == 1;
  static constexpr int kWarps = cute::size(typename Kernel::WarpLayout{}), kMmaM = Q::kRows / (16 * kWarps);
  static constexpr int kKeys = K::kKeys, kParts = Kernel::kBlockKeys / kKeys, kSlots = Kernel::kStages * kParts;
  using Rows = attention::WarpRows<kMmaM, 16 * kWarps>;
  using Scores = attention::Accumulators<kMmaM, kKeys>;
  using Sums = attention::Accumulators<kMmaM, (Kernel::kHeadDimV + 31) / 32 * 32>;
  using Scorer = attention::Scorer<typename Kernel::Score, kKeys, Rows>;
  using Softmax = attention::Softmax<Rows::kPerThread>;
  using Scheduler = attention::Scheduler<Kernel::kBlockKeys, attention::Warp>;
  using Output = attention::Output<Element, Kernel::kHeadDimV, kWarps, Kernel::kRegisters>;

  struct Located : Piece {
    const Stored *k_start, *v_start;
  };

  struct Shared {
    Q q;
    K k[kSlots];
    V v[kSlots];
    Located piece;
    typename Scheduler::State scheduler;
    int ticket;
  };

 public:
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kSharedBytes = sizeof(Shared);

  struct Inputs {
    HeadMatrix<Element> q;
    HeadMatrix<Stored> k, v;
    Pages pages;
    float scale;
    Mask mask;
    typename Kernel::Dropout dropout;
    Scales k_scales, v_scales;
  };

  // The host divides the work by these numbers, so an edit must not change them.
  static constexpr bool is_launched_as(const int (&tile)[2]) {
    return tile[0] == Q::kRows && tile[1] == Kernel::kBlockKeys;
  }

  template <class... Operands>
  static __device__ void run(const Inputs& in, const Output& output, const attention::Schedule& schedule,
                             const Operands&... operands) {
    extern __shared__ __align__(128) char memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    const Rows rows{16 * uniform(threadIdx.x / 32)};
    wait_for_inputs();
    release_next_kernel();

    if (threadIdx.x == 0) shared.ticket = -1;
    for (const Located& piece = shared.piece;;) {
      __syncthreads();
      if (rows.first == 0) deal(in, schedule, shared);
      __syncthreads();
      if (uniform(piece.queries) == 0) return;

      output.prepare(piece, rows);
      Sums sums{};
      Softmax softmax;
      output.start(piece, rows, softmax);
      if (uniform(piece.blocks)) {
        const Scorer scorer(piece, output.packing, rows, in.scale * attention::scale_of<kWidens>(in.k_scales, piece));
        shared.q.template load<kThreads>(in.q, output.packing, piece);
        multiply(in, shared, piece, rows, sums, [&](Scores& scores, int place) {
          scorer.apply(scores, in.mask.key_at(place), operands...);
          in.mask.hide(scores, place, piece, output.packing, rows);
          const auto rescaling = softmax.weigh(scores, scorer.exponent_scale());
          in.dropout.apply(scores, in.mask.key_at(place), piece, output.packing, rows);
          return rescaling;
        });
      }
      output.write(piece, rows, sums, softmax, in.dropout.gain * attention::scale_of<kWidens>(in.v_scales, piece));
    }
  }

 private:
  // The scheduler waits in shared memory between pieces, because the products need the registers.
  static __device__ void deal(const Inputs& in, const attention::Schedule& schedule, Shared& shared) {
    const bool first = shared.ticket < 0;
    Scheduler scheduler = first ? Scheduler(schedule.problem, schedule.division, gridDim.x)
                                : Scheduler(schedule.problem, schedule.division, shared.scheduler);
    int ticket = first ? blockIdx.x : shared.ticket;
    Piece piece{};
    for (bool draws = !first;; draws = true) {
      if (draws) ticket = attention::next_ticket(schedule, scheduler.tickets(), ticket);
      piece.queries = 0;
      if (ticket >= scheduler.tickets()) break;
      piece = scheduler(ticket);
      if (piece.part < piece.parts) break;
    }
    __syncwarp();
    if (lane_index() != 0) return;
    if constexpr (Mask::kListed) {
      if (piece.queries) in.mask.select(piece, schedule.problem.tile_queries);
    }
    shared.piece = {piece, in.k.row(piece.batch, piece.kv_head, piece.k.begin),
                    in.v.row(piece.batch, piece.kv_head, piece.k.begin)};
    shared.scheduler = scheduler.state();
    shared.ticket = ticket;
  }

  template <class Weigh>
  static __device__ void multiply(const Inputs& in, Shared& shared, const Located& piece, Rows rows, Sums& sums,
                                  Weigh weigh) {
    const int first = uniform(piece.key), seen = ::min(piece.high + piece.queries - 1, piece.k.length);
    const int places = piece.blocks * kParts * Mask::kStep;
    const int end = uniform(first + (Mask::kListed ? places : ::min(places, seen - first)));
    const auto load_k = [&](int slot, int place) {
      if (place < end)
        shared.k[slot].template load<kThreads>(in.k, piece.k_start, in.pages, piece, in.mask.key_at(place));
      cp_async_fence();
    };
    const auto load_v = [&](int slot, int place) {
      if (place < end)
        shared.v[slot].template load<kThreads>(in.v, piece.v_start, in.pages, piece, in.mask.key_at(place));
      cp_async_fence();
    };
    // After this, one more tile has arrived, and the one before it is free.
    const auto await = [] {
      cp_async_wait<2 * kSlots - 2>();
      __syncthreads();
    };

    CUTE_NO_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      load_k(slot, first + slot * Mask::kStep);
      if (slot < kSlots - 1) load_v(slot, first + slot * Mask::kStep);
    }
    CUTE_NO_UNROLL
    for (int place = first, slot = 0; place < end; place += Mask::kStep, slot = slot + 1 < kSlots ? slot + 1 : 0) {
      Scores scores{};
      await();
      load_v(slot ? slot - 1 : kSlots - 1, place + (kSlots - 1) * Mask::kStep);
      add_scores<Element, Kernel::kHeadDim>(shared.q, shared.k[slot], rows, scores);
      await();
      load_k(slot, place + kSlots * Mask::kStep);
      const auto rescaling = weigh(scores, place);
      if (__builtin_expect(rescaling.needed, false)) sums.scale(rescaling.multipliers);
      add_values<Element, Kernel::kHeadDimV>(scores, shared.v[slot].values(), sums);
    }
  }
};

}  // namespace codegen::sm80
