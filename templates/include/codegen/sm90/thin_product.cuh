// Multiplies 8 rows of A by a quantized B, with mma.sync. Converting B is then nearly all the work, and it runs under
// these instructions as it does not under a wgmma that reads registers.
//
// Warps never wait for each other, so every thread must release a stage. That is so only outside a cluster.
#pragma once

#include <codegen/sm80/slabs.cuh>
#include <codegen/sm90/quantized_product.cuh>

namespace codegen::sm90 {

template <class TileShape, class WarpLayout, class Instruction, class A, class B, int Stages, int Matrices>
struct ThinProduct : QuantizedProduct<TileShape, WarpLayout, Instruction, A, B, Stages, Matrices> {
  using Base = typename ThinProduct::QuantizedProduct;
  static constexpr int kMmaM = Base::kMmaM;
  static constexpr int kChains = cute::ceil_div(4, kMmaM);  // of sums, so that no instruction waits for the one before
  static_assert(Base::kTileM == 8 && A::kInner == 64);

  template <class Accumulators>
  static __device__ void multiply(typename Base::Pipeline& pipeline, typename Base::PipelineState state,
                                  typename Base::Storage& storage, Accumulators& accumulators, int k_count,
                                  int thread) {
    const int first_column = Base::first_column(thread);
    Fragment sums[kMmaM][kChains] = {};
    CUTE_NO_UNROLL
    for (int k = 0; k < k_count; ++k, ++state) {
      typename B::Reader readers[2 * kMmaM];
      auto* slabs = storage.smem_A.data() + state.index() * 8 * B::kDepth;
      pipeline.consumer_wait(state);
      CUTE_UNROLL
      for (int part = 0; part < B::kDepth / 32; ++part) {
        uint32_t a[4], b[2][kMmaM][4];
        const int byte = part % 2 * 64 + lane_index() / 8 * 16;
        const auto& row = swizzled<cute::uint128_t, 128>(slabs + part / 2 * 8 * 64, lane_index() % 8, byte);
        cute::SM75_U32x4_LDSM_N::copy(row, a[0], a[1], a[2], a[3]);
        Base::template convert</* pinned */ false>(readers, storage.smem_B[state.index()], first_column, part, b);
        CUTE_UNROLL
        for (int i = 0; i < 2 * kMmaM; ++i) {
          const int step = i / kMmaM, slice = i % kMmaM, chain = (2 * part + step) % kChains;
          sm80::multiply_add<typename B::Element>(sums[slice][chain].values, b[step][slice], a + 2 * step);
        }
      }
      pipeline.consumer_release(state);
    }
    cute::clear(accumulators);
    CUTE_UNROLL
    for (int i = 0; i < kMmaM * kChains; ++i) {
      add<false>(reinterpret_cast<Fragment*>(accumulators.data())[i / kChains * 2], sums[i / kChains][i % kChains]);
    }
  }

  template <class Accumulators>
  static __device__ void drain(typename Base::Pipeline&, typename Base::PipelineState, Accumulators& accumulators,
                               int) {
    Base::turn(accumulators);
  }
};

}  // namespace codegen::sm90
