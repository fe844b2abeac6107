// Tensor cores keep only about 14 bits of a sum of fp8 products. So each 128 are summed on their own, and added in
// fp32.
#pragma once

#include <codegen/sm90/shared_product.cuh>

namespace codegen::sm90 {

// A warpgroup takes its slices of 64 rows one at a time, so only one slice's registers are doubled.
template <class TileShape, class WarpLayout, class Instruction, class A, class B, int Stages, int Matrices>
struct PromotingProduct : SharedProduct<TileShape, WarpLayout, Instruction, A, B, Stages, Matrices> {
  using Base = typename PromotingProduct::SharedProduct;
  static constexpr bool kTakesSteps = false;

  template <class Accumulators>
  static __device__ void multiply(typename Base::Pipeline& pipeline, typename Base::PipelineState state,
                                  typename Base::Storage& storage, Accumulators& accumulators, int k_count,
                                  int thread) {
    using namespace cute;
    constexpr int kMmaM = Base::WarpStrip::kMmaM, kSteps = Base::kTileK / 32, kRuns = kMmaM * ((kSteps + 3) / 4);
    typename Base::TiledMma mma;
    const auto slice = mma.get_slice(uniform(thread / 128) * 128);
    const Tensor a = slice.partition_A(storage.smem_A);
    const Tensor b = slice.partition_B(storage.smem_B);
    auto sums = make_tensor_like(accumulators(_, 0, 0));
    clear(accumulators);
    CUTE_NO_UNROLL
    for (int k = 0; k < k_count; ++k, ++state) {
      pipeline.consumer_wait(state);
      CUTE_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        const int slice = run % kMmaM, first = run / kMmaM * 4;
        warpgroup_fence_operand(sums);
        warpgroup_arrive();
        CUTE_UNROLL
        for (int step = first; step < cute::min(first + 4, kSteps); ++step) {
          mma.accumulate_ = step > first ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
          gemm(mma, a(_, slice, step, state.index()), b(_, 0, step, state.index()), sums);
        }
        warpgroup_commit_batch();
        warpgroup_wait<0>();
        warpgroup_fence_operand(sums);
        if (run + 1 == kRuns) pipeline.consumer_release(state);
        CUTE_UNROLL
        for (int i = 0; i < size(sums); ++i) accumulators(i, slice, 0) += sums(i);
      }
    }
  }

  template <class... Unused>
  static __device__ void drain(Unused&&...) {}
};

}  // namespace codegen::sm90
