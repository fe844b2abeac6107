// Tensor cores keep only about 14 bits of a sum of fp8 products. So each stage is summed on its own, and added in fp32.
#pragma once

#include <codegen/sm90/relay.cuh>
#include <codegen/sm90/shared_product.cuh>

namespace codegen::sm90 {

// A warpgroup takes its bands of 64 rows one at a time, so only one band's registers are doubled.
template <class TileShape, class WarpLayout, class Instruction, class A, class B, int Stages, bool Gated>
struct PromotingProduct : SharedProduct<TileShape, WarpLayout, Instruction, A, B, Stages, Gated> {
  using Base = typename PromotingProduct::SharedProduct;

  template <class Accumulators>
  static __device__ void multiply(typename Base::Pipeline& pipeline, typename Base::PipelineState state,
                                  typename Base::Storage& storage, Accumulators& accumulators, int k_count,
                                  int thread) {
    using namespace cute;
    using Collective = typename Base::Collective;
    constexpr int kBands = Base::WarpStrip::kBands;
    typename Base::TiledMma mma;
    const int group = uniform(thread / 128);
    const auto slice = mma.get_slice(group * 128);
    const Tensor a = slice.partition_fragment_A(
        make_tensor(make_smem_ptr(storage.smem_A.data()), typename Collective::SmemLayoutA{}));
    const Tensor b = slice.partition_fragment_B(
        make_tensor(make_smem_ptr(storage.smem_B.data()), typename Collective::SmemLayoutB{}));
    const Relay<Base::kWarps / 4> relay(group);
    auto sums = make_tensor_like(accumulators(_, 0, 0));
    clear(accumulators);
    CUTE_NO_UNROLL
    for (int k = 0; k < k_count; ++k, ++state) {
      pipeline.consumer_wait(state);
      CUTE_UNROLL
      for (int band = 0; band < kBands; ++band) {
        relay.take();
        warpgroup_fence_operand(sums);
        warpgroup_arrive();
        CUTE_UNROLL
        for (int step = 0; step < size<2>(a); ++step) {
          mma.accumulate_ = step ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
          gemm(mma, a(_, band, step, state.index()), b(_, 0, step, state.index()), sums);
        }
        warpgroup_commit_batch();
        relay.pass(band + 1 < kBands || k + 1 < k_count);
        warpgroup_wait<0>();
        warpgroup_fence_operand(sums);
        if (band + 1 == kBands) pipeline.consumer_release(state);
        CUTE_UNROLL
        for (int i = 0; i < size(sums); ++i) accumulators(i, band, 0) += sums(i);
      }
    }
  }

  template <class... Unused>
  static __device__ void drain(Unused&&...) {}
};

}  // namespace codegen::sm90
