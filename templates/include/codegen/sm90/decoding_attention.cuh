// Attention for tiles of 16 rows, as in decoding, where all that counts is to read the cache as fast as it comes.
//
// The warps share out each block's keys, and each keeps a softmax and sums of its own. At a piece's end they leave
// those in shared memory and go on. Of the first four warps, one deals the pieces, one adds up and writes the results,
// and two load.
#pragma once

#include <codegen/sm90/attention_start.cuh>
#include <codegen/sm90/decoding_products.cuh>

namespace codegen::sm90 {

template <class Kernel>
class DecodingAttention {
  using Q = typename Kernel::Q;
  using K = typename Kernel::K;
  using V = typename Kernel::V;
  using Mask = typename Kernel::Mask;
  static constexpr int kWarps = cute::size(typename Kernel::WarpLayout{}), kKeys = K::kRows, kShare = kKeys / kWarps;
  static constexpr bool kScaled = sizeof(typename K::Element) == 1;
  using Products = DecodingProducts<Q, K, V, kShare>;
  using Sums = typename Products::Sums;
  using Rows = attention::WarpRows<1, 16>;
  using Total = attention::Total;
  using Output = attention::Output<typename Q::Element, Kernel::kHeadDimV, 1, Kernel::kConsumerRegisters>;
  using QueryRing = Ring<Kernel::kQueryStages>;
  using BlockRing = Ring<Kernel::kStages>;
  using Handover = Ring<1, true>;
  static_assert(Q::kRows == 16 && kShare % 16 == 0 && !Mask::kListed && !Kernel::Dropout::kDrops);

  // A warp's result for one row. Its size puts the rows in different banks.
  struct alignas(16) Part {
    float sums[V::kWidth];
    Total total;
    float unused[6];
  };

  struct Shared {
    alignas(1024) typename Q::Element q[Kernel::kQueryStages][Q::kElements];
    alignas(1024) typename K::Element k[Kernel::kStages][K::kElements], v[Kernel::kStages][V::kElements];
    Part parts[kWarps][16];
    PieceQueue<kKeys, Mask> pieces;
    QueryRing queries;
    BlockRing blocks;
    Handover handover;

    __device__ void init_barriers() {
      pieces.init(3 + kWarps);
      queries.init(kWarps);
      blocks.init(kWarps, 2);
      handover.init(1, kWarps);
    }
  };

  // Of all the warps together.
  struct Totals {
    Total rows[2] = {{attention::minus_infinity(), 0.0f}, {attention::minus_infinity(), 0.0f}};

    __device__ void start_with(int r, float exponent) { rows[r] = {exponent, 1.0f}; }
    __device__ Total total(int r) const { return rows[r]; }
  };

 public:
  static constexpr int kThreads = 32 * (4 + kWarps);
  static constexpr int kSharedBytes = sizeof(Shared);

  struct Inputs {
    HeadMatrix q, k, v;
    int query_rows;  // of Q's box
    PagedRuns pages;
    float scale;
    Mask mask;
    typename Kernel::Dropout dropout;
    Scales k_scales, v_scales;
  };

  // The host divides the work and encodes the tensor maps by these numbers, so an edit must not change them.
  static constexpr bool is_launched_as(const int (&tile)[2], const int (&boxes)[3]) {
    return has_boxes<Q, K, V>(tile, boxes);
  }

  template <class... Operands>
  static __device__ void run(const Inputs& in, const Output& output, const attention::Schedule& schedule,
                             const Operands&... operands) {
    const int warp = cutlass::canonical_warp_idx_sync();
    auto& shared = start_attention<Shared>(in, schedule, warp);

    if (warp == 0) shared.pieces.deal(schedule, in.mask);
    if (warp == 1) finish(in, output, shared);
    if (warp == 2) load_keys(in, !schedule.in_turn, shared);
    if (warp == 3) load_values(in, shared);
    if (warp >= 4) consume(in, output.packing, shared, warp - 4, operands...);
  }

 private:
  static __device__ void load_keys(const Inputs& in, bool asks, Shared& shared) {
    typename QueryRing::State q;
    typename BlockRing::State block;
    shared.pieces.for_each_block(in.mask, asks, [&](const Piece& piece, int key) {
      if (key == uniform(piece.key)) {
        load_queries<Q>(in.q, in.query_rows, piece, shared.queries.claim(q), shared.q[q.index()]);
        ++q;
      }
      K::load_by_lanes(in.k, in.pages, piece, key, shared.blocks.claim(block), shared.k[block.index()]);
      ++block;
    });
  }

  static __device__ void load_values(const Inputs& in, Shared& shared) {
    typename BlockRing::State block;
    shared.pieces.for_each_block(in.mask, false, [&](const Piece& piece, int key) {
      V::load_by_lanes(in.v, in.pages, piece, key, shared.blocks.claim(block), shared.v[block.index()]);
      ++block;
    });
  }

  template <class... Operands>
  static __device__ void consume(const Inputs& in, const attention::Packing& packing, Shared& shared, int warp,
                                 const Operands&... operands) {
    typename QueryRing::State q;
    typename BlockRing::State block;
    typename Handover::State handed;
    shared.pieces.for_each([&](const Piece& piece) {
      const attention::Scorer<typename Kernel::Score, kShare, Rows> scorer(
          piece, packing, Rows{}, in.scale * attention::scale_of<kScaled>(in.k_scales, piece));
      const int first = uniform(piece.key), end = first + uniform(piece.blocks) * kKeys;
      const int live_begin = ::max(piece.live_begin(), 0), live_end = piece.live_end();
      Products products(warp * kShare);
      if (first != end) {
        shared.queries.wait(q);
        products.hold_queries(shared.q[q.index()]);
        __syncwarp();
        shared.queries.release(q), ++q;
      }
      Sums sums{};
      attention::Softmax<2> softmax;
      CUTE_NO_UNROLL
      for (int key = first; key != end; key += kKeys, ++block) {
        shared.blocks.wait(block);
        auto scores = products.multiply_keys(shared.k[block.index()]);
        scorer.apply(scores, key + warp * kShare, operands...);
        const auto rescaling = softmax.weigh(scores, scorer.exponent_scale());
        if (__builtin_expect(rescaling.needed, false)) sums.scale(rescaling.multipliers);
        products.add_values(scores, shared.v[block.index()], live_begin - key, live_end - key, sums);
        shared.blocks.release(block);
      }

      Barrier& full = shared.handover.acquire(handed);
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        Part& part = shared.parts[warp][Rows{}.of_thread(r)];
        const Total total = softmax.total(r);
        if (fragment_column() == 0) part.total = total;
        CUTE_UNROLL
        for (int c = 0; c < Sums::kPerRow; ++c) part.sums[Products::column(c)] = sums(r, c);
      }
      full.arrive(), ++handed;
    });
  }

  static __device__ void finish(const Inputs& in, const Output& output, Shared& shared) {
    typename Handover::State handed;
    shared.pieces.for_each([&](const Piece& piece) {
      const float scale = attention::scale_of<kScaled>(in.v_scales, piece);
      Sums sums{};
      Totals totals;
      output.prepare(piece, Rows{});
      output.start(piece, Rows{}, totals);
      shared.handover.wait(handed);
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) add_parts(shared, r, totals.rows[r], sums);
      shared.handover.release(handed), ++handed;
      output.write(piece, Rows{}, sums, totals, scale, shared.pieces.one_wave());
    });
  }

  static __device__ void add_parts(const Shared& shared, int r, Total& total, Sums& sums) {
    const int row = Rows{}.of_thread(r);
    float peak = total.peak;
    CUTE_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) peak = fmaxf(peak, shared.parts[warp][row].total.peak);
    const auto weight_of = [&](Total x) { return attention::power2(x.peak - attention::offset_for(peak)); };
    total = {peak, weight_of(total) * total.sum};
    CUTE_NO_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      const Part& part = shared.parts[warp][row];
      const float weight = weight_of(part.total);
      total.sum += weight * part.total.sum;
      sums.change_row(r, [&](float sum, int column) { return sum + weight * part.sums[column + fragment_column()]; });
    }
  }
};

}  // namespace codegen::sm90
