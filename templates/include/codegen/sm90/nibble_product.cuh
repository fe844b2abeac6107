// Multiplies fp8 by 4-bit codes, as `nibbles.cuh` describes. Each group is summed on its own. One warpgroup adds its
// sums in while another's are on the tensor cores, and reads its next stage while its own are.
#pragma once

#include <codegen/nibbles.cuh>
#include <codegen/sm90/quantized_product.cuh>
#include <codegen/sm90/row_product.cuh>

namespace codegen::sm90 {

template <class TileShape, class WarpLayout, class Instruction, class A, class B, int Stages, int Matrices,
          class RowInstruction>
struct NibbleProduct : QuantizedProduct<TileShape, WarpLayout, Instruction, A, B, Stages, Matrices> {
  using Base = typename NibbleProduct::QuantizedProduct;
  static constexpr int kMmaM = Base::kMmaM, kColumns = Base::kColumns, kParts = B::kGroupParts;
  using Rows = RowProduct<RowInstruction, kMmaM, Base::kTileM, B::kGroups>;

  struct Storage : Base::Storage {
    typename Rows::Tile row_sums[Base::kWarps / 4];
  };

  template <class Accumulators, class RowSums>
  static __device__ void multiply(typename Base::Pipeline& pipeline, typename Base::PipelineState state,
                                  Storage& storage, Accumulators& accumulators, int k_count, int thread,
                                  RowSums& row_sums) {
    using namespace cute;
    const Tensor a = Base::template descriptors<Stages>(storage.smem_A.data());
    const int first_column = Base::strip_column(uniform(thread / 32)) + fragment_row();
    auto products = Base::make_accumulators();
    Rows rows(storage.row_sums, thread);
    rows.load(row_sums, 0);
    clear(accumulators);
    pipeline.consumer_wait(state);
    Share next = share_of(storage.smem_B[state.index()], first_column, row_sums);
    auto ahead = state;
    const auto look_ahead = [&] { return ++ahead, pipeline.consumer_test_wait(ahead); };
    auto landed = look_ahead();

    // `place` is the stage's among those that share a row product, which is added here if they are `complete`.
    // Nothing may branch while the products run: ptxas then reuses the registers that they are still reading.
    // So the next stage is awaited first, and after the last, what is read in its place is never used.
    const auto take_stage = [&](int place, bool complete) {
      const auto current = state;
      const Share now = next;
      CUTE_UNROLL
      for (int group = 0; group < B::kGroups; ++group) {
        const int index = place * B::kGroups + group;
        const bool ends = group + 1 == B::kGroups, adds_rows = complete && index + 1 == Rows::kGroups;
        if (ends && --k_count > 0) pipeline.consumer_wait(state = ahead, landed);
        rows.note(index, now.factors[group]);
        if (adds_rows) {
          start(now.codes, group, a(_, _, _, current.index()), products, rows.prepare(accumulators));
        } else {
          start(now.codes, group, a(_, _, _, current.index()), products, [] {});
        }
        if (complete && index == 1) rows.share(), rows.load(row_sums, Rows::kStages - place);
        if (ends) {
          row_sums.advance();
          next = share_of(storage.smem_B[state.index()], first_column, row_sums);
          landed = look_ahead();
        }
        warpgroup_wait<0>();
        warpgroup_fence_operand(products);
        if (adds_rows) warpgroup_fence_operand(accumulators);
        if (ends) pipeline.consumer_release(current);
        add(products, now.factors[group], accumulators);
      }
    };

    CUTE_NO_UNROLL
    while (k_count >= Rows::kStages) {
      CUTE_UNROLL
      for (int place = 0; place < Rows::kStages; ++place) take_stage(place, true);
    }
    if (Rows::kStages == 1 || k_count == 0) return;
    CUTE_NO_UNROLL
    for (int place = 0; k_count > 0; ++place) take_stage(place, false);
    rows.share();
    const auto add_rows = rows.prepare(accumulators);
    warpgroup_arrive();
    add_rows();
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    warpgroup_fence_operand(accumulators);
  }

  template <class Accumulators>
  static __device__ void drain(typename Base::Pipeline&, typename Base::PipelineState, Accumulators& accumulators,
                               int) {
    Base::turn(accumulators);
  }

 private:
  // A thread's, of a stage. It has one column in each half of a slice.
  struct Share {
    uint4 codes[2 * kMmaM];
    typename B::Factors factors[B::kGroups][2 * kMmaM];
  };

  template <class RowSums>
  static __device__ Share share_of(const typename B::Stage* stages, int first_column, const RowSums& row_sums) {
    Share share;
    CUTE_UNROLL
    for (int half = 0; half < 2 * kMmaM; ++half) {
      const auto& stage = stages[8 * half / kColumns];
      const int column = first_column + 8 * half % kColumns;
      share.codes[half] = stage.codes[0][column][lane_index() % 4];
      CUTE_UNROLL
      for (int group = 0; group < B::kGroups; ++group) {
        share.factors[group][half] = B::factors(stage, group, column, row_sums);
      }
    }
    return share;
  }

  template <class Accumulators>
  static __device__ void add(const Accumulators& products, const typename B::Factors (&factors)[2 * kMmaM],
                             Accumulators& accumulators) {
    CUTE_UNROLL
    for (int i = 0; i < cute::size(accumulators); ++i) {
      accumulators(i) = fmaf(products(i), factors[i / (Base::kTileM / 2) * 2 + i / 2 % 2].of_product, accumulators(i));
    }
    cute::warpgroup_fence_operand(accumulators);  // or these would be put off until the next products have started
  }

  // `more` may start another instruction in the same batch.
  template <class Steps, class Products, class More>
  static __device__ void start(const uint4 (&codes)[2 * kMmaM], int group, const Steps& a, Products& products,
                               More more) {
    using namespace cute;
    uint32_t words[kParts][kMmaM][4];
    CUTE_UNROLL
    for (int i = 0; i < kParts * kMmaM * 4; ++i) {
      const int part = i / (4 * kMmaM), slice = i / 4 % kMmaM;
      words[part][slice][i % 4] = B::operand(codes[2 * slice + i % 2], group * kParts + part, i / 2 % 2);
      warpgroup_fence_operand(words[part][slice][i % 4]);
    }
    const Tensor b =
        make_tensor(make_rmem_ptr(reinterpret_cast<float_e4m3_t*>(words)), Shape<_16, Int<kMmaM>, Int<kParts>>{});
    MMA_Atom<Instruction> mma;
    warpgroup_fence_operand(products);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      mma.accumulate_ = part ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
      gemm(mma, b(_, _, part), a(_, _, group * kParts + part), products);
    }
    more();
    warpgroup_commit_batch();
  }
};

}  // namespace codegen::sm90
