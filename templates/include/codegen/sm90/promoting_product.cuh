// Tensor cores keep only about 14 bits of a sum of fp8 products. So each 128 are summed on their own, and added in
// fp32.
#pragma once

#include <codegen/sm90/shared_product.cuh>

namespace codegen::sm90 {

// A run is one instruction's rows and columns, by 128 along K. If it Overlaps, runs go into two sets of registers in
// turn, and each is added to the accumulators while the tensor cores work on the next.
template <class TileShape, class WarpLayout, class Instruction, class A, class B, int Stages, int Matrices,
          bool Overlaps = false>
struct PromotingProduct : SharedProduct<TileShape, WarpLayout, Instruction, A, B, Stages, Matrices> {
  using Base = typename PromotingProduct::SharedProduct;
  static constexpr bool kTakesSteps = false;

  template <class Accumulators>
  static __device__ void multiply(typename Base::Pipeline& pipeline, typename Base::PipelineState state,
                                  typename Base::Storage& storage, Accumulators& accumulators, int k_count,
                                  int thread) {
    const auto slice = Base::TiledMma::get_slice(uniform(thread / 128) * 128);
    cute::clear(accumulators);
    CUTE_NO_UNROLL
    for (; Overlaps && k_count >= kTogether; k_count -= kTogether)
      take<kTogether>(pipeline, state, storage, slice, accumulators);
    CUTE_NO_UNROLL
    for (; k_count > 0; --k_count) take<1>(pipeline, state, storage, slice, accumulators);
  }

  template <class... Unused>
  static __device__ void drain(Unused&&...) {}

 private:
  static constexpr int kMmaM = Base::WarpStrip::kMmaM, kMmaN = Base::kMmaN, kSteps = Base::kTileK / 32;
  static constexpr int kRuns = kMmaM * kMmaN * ((kSteps + 3) / 4);  // of a stage
  // ptxas serializes every wgmma if one is still running at a loop's end. So a turn of the loop takes several stages.
  static constexpr int kTogether = 4;

  template <int Count, class Slice, class Accumulators>
  static __device__ void take(typename Base::Pipeline& pipeline, typename Base::PipelineState& state,
                              typename Base::Storage& storage, Slice slice, Accumulators& accumulators) {
    using namespace cute;
    const Tensor a = slice.partition_A(storage.smem_A);
    const Tensor b = slice.partition_B(storage.smem_B);
    auto even = make_tensor<float>(Shape<Shape<_2, _2, Int<Base::kWidth / 8>>>{}), odd = even;
    auto released = state;
    const auto start = [&](int run, auto& sums) {
      typename Base::TiledMma mma;
      const int first = run / (kMmaM * kMmaN) * 4;
      if (run == 0) pipeline.consumer_wait(state);
      warpgroup_fence_operand(sums);
      warpgroup_arrive();
      CUTE_UNROLL
      for (int step = first; step < cute::min(first + 4, kSteps); ++step) {
        mma.accumulate_ = step > first ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
        gemm(mma, a(_, run / kMmaN % kMmaM, step, state.index()), b(_, run % kMmaN, step, state.index()), sums);
      }
      warpgroup_commit_batch();
      if (run + 1 == kRuns) ++state;
    };
    const auto promote = [&](int run, auto& sums) {
      warpgroup_fence_operand(sums);
      if (run + 1 == kRuns) pipeline.consumer_release(released), ++released;
      CUTE_UNROLL
      for (int i = 0; i < size(sums); ++i)
        accumulators(run % kMmaN * size(sums) + i, run / kMmaN % kMmaM, 0) += sums(i);
    };

    const auto sums_of = [&](int run) -> auto& { return Overlaps && run % 2 ? odd : even; };
    CUTE_UNROLL
    for (int next = 0; next < Count * kRuns + Overlaps; ++next) {
      if (next < Count * kRuns) start(next % kRuns, sums_of(next));
      if (next < Overlaps) continue;
      next < Count* kRuns ? warpgroup_wait<Overlaps>() : warpgroup_wait<0>();
      promote((next - Overlaps) % kRuns, sums_of(next - Overlaps));
    }
  }
};

}  // namespace codegen::sm90
