// Multiplies tiles that are both in shared memory, with A and B exchanged. So a tile's M is any multiple of 8, which
// wastes less on a product of few rows.
#pragma once

#include <codegen/sm90/turned_product.cuh>

namespace codegen::sm90 {

// A warpgroup takes 64 columns of B, or of each of `gate` and `up`.
template <class TileShape, class WarpLayout, class Instruction, class A, class B, int Stages, int Matrices>
struct ExchangedProduct : TurnedProduct<TileShape, WarpLayout, Instruction, A, B, Stages, Matrices, false> {
  using Base = typename ExchangedProduct::TurnedProduct;
  static constexpr int kTileM = Base::kTileM, kTileN = Base::kTileN, kTileK = Base::kTileK;
  static_assert(Base::kMmaM == Matrices);

  struct alignas(128) Storage {
    cute::array<typename A::Element, Stages * kTileM * kTileK> smem_A;
    cute::array<typename B::Element, Stages * kTileN * kTileK> smem_B;
  };

  // The last iteration is still running on return.
  template <class Accumulators>
  static __device__ void multiply(typename Base::Pipeline& pipeline, typename Base::PipelineState state,
                                  Storage& storage, Accumulators& accumulators, int k_count, int thread) {
    using namespace cute;
    MMA_Atom<Instruction> mma;
    const Tensor a = Base::template descriptors<Stages>(storage.smem_A.data());
    const Tensor b = B::template Stages<kTileN, kTileK>::template of<Stages, Matrices, Base::kRun>(
        storage.smem_B.data(), uniform(thread / 128) * 64);
    auto released = state;
    if constexpr (kTileM % 16 != 0) clear(accumulators);
    CUTE_NO_UNROLL
    for (int k = 0; k < k_count; ++k, ++state) {
      pipeline.consumer_wait(state);
      warpgroup_fence_operand(accumulators);
      warpgroup_arrive();
      CUTE_UNROLL
      for (int step = 0; step < size<2>(a); ++step) {
        mma.accumulate_ = step > 0 || k > 0 ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
        gemm(mma, b(_, _, step, state.index()), a(_, _, step, state.index()), Base::multiplied(accumulators));
      }
      warpgroup_commit_batch();
      warpgroup_wait<1>();
      warpgroup_fence_operand(accumulators);
      if (k > 0) pipeline.consumer_release(released), ++released;
    }
  }
};

}  // namespace codegen::sm90
