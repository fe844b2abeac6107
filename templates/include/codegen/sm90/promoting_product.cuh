// Tensor cores keep only about 14 bits of a sum of fp8 products. So each 128 are summed on their own, and added in
// fp32. That is also where scales that change along K come in.
#pragma once

#include <codegen/scales.cuh>
#include <codegen/sm90/shared_product.cuh>

namespace codegen::sm90 {

// A run is one instruction's rows and columns, by 128 along K. If it Overlaps, runs go into two sets of registers in
// turn, and each is added to the accumulators while the tensor cores work on the next.
template <class TileShape, class WarpLayout, class Instruction, class A, class B, int Stages, int Matrices,
          bool Overlaps = false>
struct PromotingProduct : SharedProduct<TileShape, WarpLayout, Instruction, A, B, Stages, Matrices> {
  using Base = typename PromotingProduct::SharedProduct;
  static constexpr bool kTakesSteps = false;

  template <class Accumulators, class Scaler = Unscaled>
  static __device__ void multiply(typename Base::Pipeline& pipeline, typename Base::PipelineState state,
                                  typename Base::Storage& storage, Accumulators& accumulators, int k_count, int thread,
                                  Scaler&& scaler = Scaler()) {
    const auto slice = Base::TiledMma::get_slice(uniform(thread / 128) * 128);
    cute::clear(accumulators);
    auto* totals = reinterpret_cast<Fragment*>(accumulators.data());
    int k = 0;
    if constexpr (!Overlaps) pipeline.consumer_wait(state);
    CUTE_NO_UNROLL
    for (; Overlaps && k + kTogether <= k_count; k += kTogether)
      take<kTogether>(pipeline, state, storage, slice, totals, scaler, 0, true);
    CUTE_NO_UNROLL
    for (; k < k_count; ++k)
      take<1>(pipeline, state, storage, slice, totals, scaler, k & kTogether - 1, k + 1 < k_count);
  }

  template <class... Unused>
  static __device__ void drain(Unused&&...) {}

 private:
  static constexpr int kMmaM = Base::WarpStrip::kMmaM, kMmaN = Base::kMmaN, kSteps = Base::kTileK / 32;
  static constexpr int kRuns = kMmaM * kMmaN * ((kSteps + 3) / 4);  // of a stage
  // ptxas serializes every wgmma if one is still running at a loop's end. So a turn of the loop takes several stages.
  static constexpr int kTogether = 4;

  template <int Count, class Slice, class Scaler>
  static __device__ void take(typename Base::Pipeline& pipeline, typename Base::PipelineState& state,
                              typename Base::Storage& storage, Slice slice, Fragment* totals, Scaler& scaler, int phase,
                              bool more) {
    using namespace cute;
    const Tensor a = slice.partition_A(storage.smem_A);
    const Tensor b = slice.partition_B(storage.smem_B);
    auto even = make_tensor<typename Base::Sum>(Shape<Shape<_2, _2, Int<Base::kWidth / 8>>>{}), odd = even;
    auto released = state;
    const auto start = [&](int run, auto& sums) {
      typename Base::TiledMma mma;
      const int first = run / (kMmaM * kMmaN) * 4;
      if (Overlaps && run == 0) pipeline.consumer_wait(state);
      warpgroup_fence_operand(sums);
      warpgroup_arrive();
      CUTE_UNROLL
      for (int step = first; step < cute::min(first + 4, int{kSteps}); ++step) {
        mma.accumulate_ = step > first ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
        gemm(mma, a(_, run / kMmaN % kMmaM, step, state.index()), b(_, run % kMmaN, step, state.index()), sums);
      }
      warpgroup_commit_batch();
      if (run + 1 == kRuns) ++state;
      // Otherwise the next stage is awaited here, while the tensor cores have work.
      if (!Overlaps && run + 1 == kRuns && more) pipeline.consumer_wait(state);
    };
    decltype(scaler.stage(0)) scales;
    const auto promote = [&](int run, auto& sums) {
      warpgroup_fence_operand(sums);
      if (run + 1 == kRuns) pipeline.consumer_release(released), ++released;
      CUTE_UNROLL
      for (int i = 0; i < Base::kWidth / 8; ++i) {
        const int fragment = run % (kMmaM * kMmaN) * Base::kWidth / 8 + i;
        scales.add(totals[fragment], &sums(4 * i), fragment);
      }
    };

    const auto sums_of = [&](int run) -> auto& { return Overlaps && run % 2 ? odd : even; };
    CUTE_UNROLL
    for (int next = 0; next < Count * kRuns + Overlaps; ++next) {
      if (next < Count * kRuns) start(next % kRuns, sums_of(next));
      const int run = next - Overlaps;
      if (run < 0) continue;
      if (run % kRuns == 0) scales = scaler.stage(phase + run / kRuns);
      next < Count* kRuns ? warpgroup_wait<Overlaps>() : warpgroup_wait<0>();
      promote(run % kRuns, sums_of(run));
    }
  }
};

}  // namespace codegen::sm90
