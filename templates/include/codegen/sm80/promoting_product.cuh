// Multiplies 8-bit tiles whose scales change along K. Each stage is summed on its own, and then scaled and added.
#pragma once

#include <codegen/scales.cuh>
#include <codegen/sm80/stages.cuh>
#include <codegen/sm80/warps.cuh>
//
#include <cutlass/arch/mma.h>

namespace codegen::sm80 {

template <class TileShape, class WarpLayout, class A_, class B_, int Stages, int Matrices>
struct PromotingProduct : Warps<TileShape, WarpLayout, Matrices> {
  using A = A_;
  using B = B_;
  using Base = typename PromotingProduct::Warps;
  using TileA = StagedRows<typename A::Element, Base::kTileM, kScaledDepth, Base::kThreads>;
  using TileB = StagedRows<typename B::Element, Base::kTileN, kScaledDepth, Base::kThreads>;
  using ThreadMapA = typename TileA::ThreadMap;
  static constexpr bool kIntegerSums = cute::is_same_v<typename A::Element, int8_t>;
  static_assert(Base::kTileK == kScaledDepth);

  struct Stage {
    TileA a;
    TileB b;
  };
  using Storage = Stage[Stages];

  template <class CursorA, class Arguments, class Scaler>
  static __device__ void multiply(CursorA a, const Arguments& in, const TileWork& work, Storage& storage,
                                  typename Base::Sums& sums, Scaler& scaler) {
    using CursorB = TiledCursor<B, typename TileB::ThreadMap, kScaledDepth, (Matrices > 1) * Base::WarpStrip::kColumns>;
    CursorB b(in.b, in.b_up, work, work.column, in.n, in.k);
    const int warp = uniform(threadIdx.x / 32);
    const auto load = [&](Stage& stage, int, auto exact) {
      stage.a.template load<decltype(exact)::value>(a);
      stage.b.template load<decltype(exact)::value>(b);
    };
    run_stages(storage, work, sums, load, [&](Stage& stage) { multiply_stage(stage, warp, scaler.stage(0), sums); });
  }

 private:
  using Sum = cute::conditional_t<kIntegerSums, int, float>;
  using Instruction = cutlass::arch::Mma<
      cutlass::gemm::GemmShape<16, 8, 32>, 32, typename A::Element, cutlass::layout::RowMajor, typename B::Element,
      cutlass::layout::ColumnMajor, Sum, cutlass::layout::RowMajor,
      cute::conditional_t<kIntegerSums, cutlass::arch::OpMultiplyAddSaturate, cutlass::arch::OpMultiplyAdd>>;

  // ldmatrix takes two 8-bit elements for one of 16, and leaves them as the instruction wants them.
  //
  // The strip's shorter side stays in registers, and the other goes by. sm_90 and sm_100 widen fp8 to fp16 for
  // mma.sync, so there what stays takes twice the registers.
  template <class Scales>
  static __device__ void multiply_stage(Stage& stage, int warp, const Scales& scales, typename Base::Sums& sums) {
    constexpr int kMmaM = Base::kRows / 16, kAcross = Base::kColumns / 8, kSteps = kScaledDepth / 32;
    const auto read_a = stage.a.as_a(Base::strip_row(warp));
    const auto read_b = stage.b.as_b(Matrices * Base::strip_column(warp));
    constexpr bool kKeepsA = Base::kRows <= Base::kColumns;
    Block a[kMmaM][kSteps], b[kAcross / 2][kSteps];
    CUTE_UNROLL
    for (int i = 0; i < kAcross * kMmaM; ++i) {
      const int n = kKeepsA ? i / kMmaM : i % kAcross, slice = kKeepsA ? i % kMmaM : i / kAcross;
      typename Instruction::FragmentC terms;
      terms.clear();
      CUTE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (n == 0) read_a(16 * slice, 16 * step, a[slice][step]);
        if (n % 2 == 0 && slice == 0) read_b(8 * n, 16 * step, b[n / 2][step]);
        Instruction{}(terms, reinterpret_cast<const typename Instruction::FragmentA&>(a[slice][step]),
                      reinterpret_cast<const typename Instruction::FragmentB&>(b[n / 2][step][n % 2 * 2]), terms);
      }
      scales.add(sums[slice][n], terms.data(), slice * kAcross + n);
    }
  }
};

}  // namespace codegen::sm80
