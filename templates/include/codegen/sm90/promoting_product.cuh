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
    const auto a = slice.partition_A(storage.smem_A);
    const auto b = slice.partition_B(storage.smem_B);
    cute::clear(accumulators);
    auto* totals = reinterpret_cast<Fragment*>(accumulators.data());
    if constexpr (Overlaps) {
      int k = 0;
      CUTE_NO_UNROLL
      for (; k + kTogether <= k_count; k += kTogether) overlap<kTogether>(pipeline, state, a, b, totals, scaler, 0);
      CUTE_NO_UNROLL
      for (; k < k_count; ++k) overlap<1>(pipeline, state, a, b, totals, scaler, k & kTogether - 1);
    } else {
      alternate(pipeline, state, a, b, totals, scaler, k_count);
    }
  }

  template <class... Unused>
  static __device__ void drain(Unused&&...) {}

 private:
  static constexpr int kMmaM = Base::WarpStrip::kMmaM, kMmaN = Base::kMmaN, kSteps = Base::kTileK / 32;
  static constexpr int kRuns = kMmaM * kMmaN * ((kSteps + 3) / 4);  // of a stage
  // ptxas serializes every wgmma if one is still running at a loop's end. So a turn of the loop takes several stages.
  static constexpr int kTogether = 4;

  static __device__ auto make_sums() {
    using namespace cute;
    return make_tensor<typename Base::Sum>(Shape<Shape<_2, _2, Int<Base::kWidth / 8>>>{});
  }

  // `a` and `b` are those of one stage.
  template <class StageA, class StageB, class Sums>
  static __device__ void start(int run, const StageA& a, const StageB& b, Sums& sums) {
    using namespace cute;
    typename Base::TiledMma mma;
    const int first = run / (kMmaM * kMmaN) * 4;
    warpgroup_fence_operand(sums);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int step = first; step < cute::min(first + 4, int{kSteps}); ++step) {
      mma.accumulate_ = step > first ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
      gemm(mma, a(_, run / kMmaN % kMmaM, step), b(_, run % kMmaN, step), sums);
    }
    warpgroup_commit_batch();
  }

  template <class Sums, class Scales>
  static __device__ void promote(int run, Sums& sums, const Scales& scales, Fragment* totals) {
    cute::warpgroup_fence_operand(sums);
    CUTE_UNROLL
    for (int i = 0; i < Base::kWidth / 8; ++i) {
      const int fragment = run % (kMmaM * kMmaN) * Base::kWidth / 8 + i;
      scales.add(totals[fragment], &sums(4 * i), fragment);
    }
  }

  // With one set of registers, the tensor cores are busy only if a warpgroup adds its run, and starts the next, within
  // another's run. So all else that a stage needs is done under the runs of the stage before it.
  template <class TilesA, class TilesB, class Scaler>
  static __device__ void alternate(typename Base::Pipeline& pipeline, typename Base::PipelineState state,
                                   const TilesA& tiles_a, const TilesB& tiles_b, Fragment* totals, Scaler& scaler,
                                   int k_count) {
    using cute::_;
    auto sums = make_sums();
    auto a = tiles_a(_, _, _, state.index());
    auto b = tiles_b(_, _, _, state.index());
    auto next_scales = scaler.stage(0);
    pipeline.consumer_wait(state);
    CUTE_NO_UNROLL
    for (int next = 1; next <= k_count; ++next) {
      const auto released = state;
      const auto scales = next_scales;
      CUTE_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        start(run, a, b, sums);
        if (run == 0) next_scales = scaler.stage(next & kTogether - 1);
        if (run + 1 == kRuns) {
          ++state;
          a = tiles_a(_, _, _, state.index()), b = tiles_b(_, _, _, state.index());
          hold(a), hold(b);
          if (next < k_count) pipeline.consumer_wait(state);
        }
        cute::warpgroup_wait<0>();
        if (run + 1 == kRuns) pipeline.consumer_release(released);
        promote(run, sums, scales, totals);
      }
    }
  }

  // Keeps the compiler from working out a stage's descriptors where they are used.
  template <class Stage>
  static __device__ void hold(Stage& stage) {
    cute::warpgroup_fence_operand(stage.data().desc_.reg32_[0]);
  }

  template <int Count, class TilesA, class TilesB, class Scaler>
  static __device__ void overlap(typename Base::Pipeline& pipeline, typename Base::PipelineState& state,
                                 const TilesA& a, const TilesB& b, Fragment* totals, Scaler& scaler, int phase) {
    using cute::_;
    auto even = make_sums(), odd = even;
    auto released = state;
    decltype(scaler.stage(0)) scales;
    CUTE_UNROLL
    for (int next = 0; next <= Count * kRuns; ++next) {
      if (next < Count * kRuns) {
        if (next % kRuns == 0) pipeline.consumer_wait(state);
        start(next % kRuns, a(_, _, _, state.index()), b(_, _, _, state.index()), next % 2 ? odd : even);
        if ((next + 1) % kRuns == 0) ++state;
      }
      if (next == 0) continue;
      const int run = next - 1;
      if (run % kRuns == 0) scales = scaler.stage(phase + run / kRuns);
      next < Count* kRuns ? cute::warpgroup_wait<1>() : cute::warpgroup_wait<0>();
      if (next % kRuns == 0) pipeline.consumer_release(released), ++released;
      promote(run % kRuns, run % 2 ? odd : even, scales, totals);
    }
  }
};

}  // namespace codegen::sm90
