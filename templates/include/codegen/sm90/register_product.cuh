// Multiplies with B on the wide side of the wgmma, through registers: the instruction's rows are B's columns, and its
// columns are A's rows. So B need not lie along K, and a tile may have as few as 16 rows.
#pragma once

#include <codegen/sm90/register_operand.cuh>
//
#include <cutlass/numeric_conversion.h>

#include <cutlass/pipeline/sm90_pipeline.hpp>

namespace codegen::sm90 {

// What tensor cores ignore of `bits`: all but the top 19. It has their sign, and is zero only if they are, so that an
// infinity in the other operand gives the same in all three products. An infinity's own remainder is infinite.
__device__ __forceinline__ uint32_t remainder_of(uint32_t bits) {
  const float x = __uint_as_float(bits), magnitude = fabsf(x);
  const float rest = fmaxf(magnitude - __uint_as_float(bits & 0x7FFFE000), magnitude * 0x1p-40f);
  return cutlass::NumericConverter<tfloat32_t, float>{}(copysignf(rest, x)).raw();
}

enum class Summing {
  kPlain,
  kPromoted,  // tensor cores truncate as they add, so each stage is summed on its own, and then added in fp32
  kSplit,     // promoted too; each operand is a tf32 part and a remainder, and three products give fp32's accuracy
};

template <class TileShape, class WarpLayout, class Instruction, class A_, class B_, int Stages, bool Gated, Summing How>
struct RegisterProduct {
  using A = A_;
  using B = B_;
  using Sum = typename cute::MMA_Traits<Instruction>::ValTypeD;
  static constexpr int kTileM = cute::get<0>(TileShape{}), kTileN = cute::get<1>(TileShape{});
  static constexpr int kTileK = cute::get<2>(TileShape{}), kWarps = cute::size(WarpLayout{});
  static constexpr int kSums = Gated ? 2 : 1, kRun = kTileN / kSums;  // a stage has all of `gate`, and then all of `up`
  static constexpr bool kIntegerSums = !cute::is_same_v<Sum, float>;
  static constexpr bool kSplit = How == Summing::kSplit, kPromotes = How != Summing::kPlain;
  static_assert(cute::size<0>(WarpLayout{}) == 1 && kTileN % (16 * kWarps) == 0);
  static_assert(A::kKMajor && kTileK * sizeof(typename A::Element) == 128);

  using Wide = RegisterOperand<B, kRun, kRun / kWarps, kSums>;
  static constexpr int kBands = Wide::kBands, kWords = Wide::kWords;

  using Pipeline = cutlass::PipelineTmaAsync<Stages>;
  using PipelineState = cutlass::PipelineState<Stages>;
  using WarpStrip = Strip<kTileM / 16, 16, kRun / kWarps>;

  // A warpgroup has two buffers for A's remainders, because its warps finish reading one at different times.
  static constexpr int kRemainders = kSplit ? 2 * kWarps / 4 : 0;
  struct alignas(128) Storage {
    cute::array<typename A::Element, (Stages + kRemainders) * kTileM * kTileK> smem_A;
    cute::array<typename B::Element, Stages * kTileN * kTileK> smem_B;
  };

  static __device__ int strip_row(int) { return 0; }
  static __device__ int strip_column(int warp) { return warp * WarpStrip::kColumns; }

  static __device__ auto make_accumulators() {
    using namespace cute;
    return make_tensor<Sum>(Shape<Shape<_2, _2, Int<kTileM / 8>>, Int<kBands>, _1>{});
  }

  template <class Accumulators>
  static __device__ void multiply(Pipeline& pipeline, PipelineState state, Storage& storage, Accumulators& accumulators,
                                  int k_count, int thread) {
    using namespace cute;
    auto mma = make_tiled_mma(Instruction{});
    const Tensor a = mma.get_slice(0).partition_fragment_B(make_tensor(
        make_smem_ptr(storage.smem_A.data()),
        tile_to_shape(typename A::SmemAtom{}, Shape<Int<kTileM>, Int<kTileK>, Int<Stages + kRemainders>>{})));
    const int warp = uniform(thread / 32);
    auto stage_sums = make_accumulators();
    auto& sums = kPromotes ? stage_sums : accumulators;
    clear(accumulators);

    CUTE_NO_UNROLL
    for (int k = 0; k < k_count; ++k, ++state) {
      const int spare = Stages + warp / 4 * 2 + state.count() % 2;
      uint32_t parts[kWords], remainders[kWords];
      pipeline.consumer_wait(state);
      Wide::read(storage.smem_B.data() + state.index() * kTileN * kTileK, warp, parts);
      if constexpr (kSplit) split_a(storage, state.index(), spare, thread % 128);
      CUTE_UNROLL
      for (int i = 0; i < kWords; ++i) {
        if constexpr (kSplit) {
          warpgroup_fence_operand(remainders[i] = remainder_of(parts[i]));
        }
        warpgroup_fence_operand(parts[i]);
      }
      // One thread releases the stage for its whole warpgroup, so all must have read it by then.
      cutlass::arch::NamedBarrier::sync(128, warp / 4);

      const auto start = [&](uint32_t* words, int buffer, bool afresh) {
        using Element = typename B::Element;
        const Tensor b = make_tensor(make_rmem_ptr(reinterpret_cast<Element*>(words)),
                                     Shape<Int<16 / sizeof(Element)>, Int<kBands>, _4>{});
        CUTE_UNROLL
        for (int step = 0; step < 4; ++step) {
          mma.accumulate_ = afresh && step == 0 ? GMMA::ScaleOut::Zero : GMMA::ScaleOut::One;
          gemm(mma, b(_, _, step), a(_, _, step, buffer), sums);
        }
      };
      warpgroup_fence_operand(sums);
      warpgroup_arrive();
      if constexpr (kSplit) {  // small terms first
        start(remainders, state.index(), true);
        start(parts, spare, false);
      }
      start(parts, state.index(), How == Summing::kPromoted);
      warpgroup_commit_batch();
      warpgroup_wait<0>();
      warpgroup_fence_operand(sums);
      pipeline.consumer_release(state);
      if constexpr (kPromotes) {
        CUTE_UNROLL
        for (int i = 0; i < size(sums); ++i) accumulators(i) += sums(i);
      }
    }
  }

  // Turns the sums round, 8 by 8, into the fragments of a strip.
  template <class Accumulators>
  static __device__ void drain(Pipeline&, PipelineState, Accumulators& accumulators, int) {
    auto turned = make_accumulators();
    const bool odd = fragment_row() % 2;
    CUTE_UNROLL
    for (int i = 0; i < cute::size(accumulators); ++i) {
      const int fragment = i / 4, rows = fragment / (2 * kBands) * 2 + i / 2 % 2, columns = fragment % (2 * kBands);
      // The instruction's row that has this column is 8 * half + row.
      const int half = Wide::kInterleaved ? i % 2 : columns % 2;
      const int row = Wide::kInterleaved ? columns % 2 * 4 + fragment_column() / 2 : fragment_column() + i % 2;
      const int pair = columns / 2 * kTileM / 2 + rows * 4 + half * 2, lane = row * 4 + fragment_row() / 2;
      const Sum first = __shfl_sync(~0u, accumulators(pair), lane),
                second = __shfl_sync(~0u, accumulators(pair + 1), lane);
      turned(i) = odd ? second : first;
    }
    cute::copy(turned, accumulators);
  }

 private:
  // Each remainder goes to the place that its element has, so the swizzle does not matter.
  static __device__ void split_a(Storage& storage, int stage, int spare, int thread) {
    constexpr int kVectors = kTileM * kTileK / 4;
    auto* vectors = reinterpret_cast<uint4*>(storage.smem_A.data()) + thread;
#pragma unroll 4
    for (int i = 0; i < kVectors; i += 128) {
      const uint4 x = vectors[stage * kVectors + i];
      vectors[spare * kVectors + i] = {remainder_of(x.x), remainder_of(x.y), remainder_of(x.z), remainder_of(x.w)};
    }
    cutlass::arch::fence_view_async_shared();
  }
};

}  // namespace codegen::sm90
