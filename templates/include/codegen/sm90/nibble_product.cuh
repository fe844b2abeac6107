// Multiplies fp8 by 4-bit codes, as `nibbles.cuh` describes. Each group is summed on its own. One warpgroup adds its
// sums in while another's are on the tensor cores.
#pragma once

#include <codegen/nibbles.cuh>
#include <codegen/sm90/quantized_product.cuh>
#include <codegen/sm90/turns.cuh>

namespace codegen::sm90 {

template <class TileShape, class WarpLayout, class Instruction, class A, class B, int Stages, int Matrices>
struct NibbleProduct : QuantizedProduct<TileShape, WarpLayout, Instruction, A, B, Stages, Matrices> {
  using Base = typename NibbleProduct::QuantizedProduct;
  static constexpr int kMmaM = Base::kMmaM, kColumns = Base::kColumns, kParts = B::kGroupParts;
  static constexpr int kRows = Base::kTileM / 4;  // of A, that a thread's sums belong to

  template <class Accumulators, class RowSums>
  static __device__ void multiply(typename Base::Pipeline& pipeline, typename Base::PipelineState state,
                                  typename Base::Storage& storage, Accumulators& accumulators, int k_count, int thread,
                                  RowSums& row_sums) {
    using namespace cute;
    const Tensor a = Base::template descriptors<Stages>(storage.smem_A.data());
    const int first_column = Base::strip_column(uniform(thread / 32)) + fragment_row();
    auto products = Base::make_accumulators();
    const GroupTurns<Base::kWarps / 4> turns(thread);
    clear(accumulators);
    // The rows' sums come from L2, so a warp loads each once, a stage ahead, and hands them round by shuffles.
    float spread[B::kGroups][ceil_div(Base::kTileM, 32)];
    const auto load_rows = [&](int group, int later) {
      CUTE_UNROLL
      for (int i = 0; i < ceil_div(Base::kTileM, 32); ++i)
        spread[group][i] = row_sums.rows(group, later)[32 * i + lane_index()];
    };
    CUTE_UNROLL
    for (int group = 0; group < B::kGroups; ++group) load_rows(group, 0);

    CUTE_NO_UNROLL
    for (; k_count > 0; --k_count, ++state, row_sums.advance()) {
      // A thread has one column in each half of a slice.
      const auto stage = [&](int half) -> auto& { return storage.smem_B[state.index()][8 * half / kColumns]; };
      const auto column = [&](int half) { return first_column + 8 * half % kColumns; };
      pipeline.consumer_wait(state);
      uint4 codes[2 * kMmaM];
      CUTE_UNROLL
      for (int half = 0; half < 2 * kMmaM; ++half) codes[half] = stage(half).codes[0][column(half)][lane_index() % 4];

      CUTE_UNROLL
      for (int group = 0; group < B::kGroups; ++group) {
        // Before the products, whose end then says that every warp has finished with the stage.
        typename B::Factors factors[2 * kMmaM];
        CUTE_UNROLL
        for (int half = 0; half < 2 * kMmaM; ++half) {
          factors[half] = B::factors(stage(half), group, column(half), row_sums);
        }
        start(codes, group, a(_, _, _, state.index()), products, turns);
        turns.pass(k_count == 1 && group + 1 == B::kGroups);
        float rows[kRows];
        CUTE_UNROLL
        for (int i = 0; i < kRows; ++i) {
          rows[i] = __shfl_sync(~0u, spread[group][i / 8], fragment_column() + i / 2 % 4 * 8 + i % 2);
        }
        load_rows(group, 1);
        const auto of = [&](int i) -> auto& { return factors[i / (2 * kRows) * 2 + i / 2 % 2]; };
        CUTE_UNROLL
        for (int i = 0; i < size(accumulators); ++i) {
          of(i).add_row(accumulators(i), rows[i % (2 * kRows) / 4 * 2 + i % 2]);
        }
        warpgroup_wait<0>();
        warpgroup_fence_operand(products);
        if (group + 1 == B::kGroups) pipeline.consumer_release(state);
        CUTE_UNROLL
        for (int i = 0; i < size(accumulators); ++i) of(i).add_product(accumulators(i), products(i));
      }
    }
  }

  template <class Accumulators>
  static __device__ void drain(typename Base::Pipeline&, typename Base::PipelineState, Accumulators& accumulators,
                               int) {
    Base::turn(accumulators);
  }

 private:
  template <class Steps, class Products, class Turns>
  static __device__ void start(const uint4 (&codes)[2 * kMmaM], int group, const Steps& a, Products& products,
                               const Turns& turns) {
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
    turns.await();
    warpgroup_fence_operand(products);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      mma.accumulate_ = part ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
      gemm(mma, b(_, _, part), a(_, _, group * kParts + part), products);
    }
    warpgroup_commit_batch();
  }
};

}  // namespace codegen::sm90
