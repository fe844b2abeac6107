// What the products have in common that put B on the wide side of the wgmma. The instruction's rows
// are B's columns, and its columns are A's rows. So B may come from registers, and a tile may have as few as 8 rows.
#pragma once

#include <codegen/sm90/operand.cuh>
#include <codegen/strip.cuh>
//
#include <cutlass/pipeline/sm90_pipeline.hpp>

namespace codegen::sm90 {

// A warp takes some columns of `gate`, and then the same of `up`. Those make slices of 16. Interleaved means that the
// instruction's first 8 rows are a slice's even columns and the rest its odd ones, and not its two halves.
template <class TileShape, class WarpLayout, class Instruction, class A_, class B_, int Stages, int Matrices,
          bool Interleaved>
struct TurnedProduct {
  using A = A_;
  using B = B_;
  using Sum = typename cute::MMA_Traits<Instruction>::ValTypeD;
  static constexpr int kTileM = cute::get<0>(TileShape{}), kTileN = cute::get<1>(TileShape{});
  static constexpr int kTileK = cute::get<2>(TileShape{}), kWarps = cute::size(WarpLayout{});
  static constexpr int kSums = Matrices, kRun = kTileN / kSums;  // a stage has all of `gate`, and then all of `up`
  static constexpr int kMmaM = kTileN / kWarps / 16;
  static constexpr bool kIntegerSums = !cute::is_same_v<Sum, float>;
  static_assert(cute::size<0>(WarpLayout{}) == 1 && kTileN % (16 * kWarps) == 0 && A::kKMajor);

  static constexpr bool kTakesSteps = false;

  using Pipeline = cutlass::PipelineTmaAsync<Stages>;
  using PipelineState = cutlass::PipelineState<Stages>;
  static constexpr int kSlices = cute::ceil_div(kTileM, 16);  // the last may be half empty
  using WarpStrip = Strip<kSlices, 16, kRun / kWarps>;

  static __device__ int strip_row(int) { return 0; }
  static __device__ int strip_column(int warp) { return warp * WarpStrip::kColumns; }

  static __device__ auto make_accumulators() {
    using namespace cute;
    return make_tensor<Sum>(Shape<Shape<_2, _2, Int<2 * kSlices>>, Int<kMmaM>, _1>{});
  }

  // For a product that leaves its last stage running.
  template <class Accumulators>
  static __device__ void drain(Pipeline& pipeline, PipelineState state, Accumulators& accumulators, int k_count) {
    cute::warpgroup_wait<0>();
    cute::warpgroup_fence_operand(accumulators);
    pipeline.consumer_release(state.advance(k_count - 1));
    turn(accumulators);
  }

 protected:
  // Those of the accumulators that the instruction has.
  template <class Accumulators>
  static __device__ auto multiplied(Accumulators& accumulators) {
    using namespace cute;
    using Own =
        Layout<Shape<Shape<_2, _2, Int<kTileM / 8>>, Int<kMmaM>, _1>, Stride<Stride<_1, _2, _4>, Int<8 * kSlices>, _0>>;
    return make_tensor(accumulators.data(), Own{});
  }

  // The instruction's second operand, by step along K and by buffer.
  template <int Buffers>
  static __device__ auto descriptors(typename A::Element* tiles) {
    return A::template Stages<kTileM, kTileK>::template of<Buffers>(tiles);
  }

  // Turns the sums round, 8 by 8, into the fragments of a strip.
  template <class Accumulators>
  static __device__ void turn(Accumulators& accumulators) {
    auto turned = make_accumulators();
    const bool odd = fragment_row() % 2;
    const auto from = [](Sum value, int row) { return __shfl_sync(~0u, value, row * 4 + fragment_row() / 2); };
    CUTE_UNROLL
    for (int i = 0; i < cute::size(accumulators); i += 2) {
      const int fragment = i / 4, rows = fragment / (2 * kMmaM) * 2 + i / 2 % 2, columns = fragment % (2 * kMmaM);
      const Sum* block = &accumulators(columns / 2 * 8 * kSlices + rows * 4);
      if constexpr (Interleaved) {
        const int row = columns % 2 * 4 + fragment_column() / 2;
        const Sum got[] = {from(block[0], row), from(block[1], row), from(block[2], row), from(block[3], row)};
        turned(i) = odd ? got[1] : got[0], turned(i + 1) = odd ? got[3] : got[2];
      } else {  // first the elements whose row and column have the same parity, and then the others
        const Sum left = block[columns % 2 * 2], right = block[columns % 2 * 2 + 1];
        const Sum same = from(odd ? right : left, fragment_column() + odd);
        const Sum other = from(odd ? left : right, fragment_column() + !odd);
        turned(i) = odd ? other : same, turned(i + 1) = odd ? same : other;
      }
    }
    cute::copy(turned, accumulators);
  }
};

}  // namespace codegen::sm90
