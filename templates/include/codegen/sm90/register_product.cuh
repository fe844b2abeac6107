// Multiplies with B read into registers as it is, for formats that wgmma cannot take from shared memory: those that do
// not lie along K, and fp32, which must be split.
#pragma once

#include <codegen/sm90/register_operand.cuh>
#include <codegen/sm90/turned_product.cuh>
#include <codegen/summing.cuh>

namespace codegen::sm90 {

template <class TileShape, class WarpLayout, class Instruction, class A, class B, int Stages, int Matrices, Summing How>
struct RegisterProduct
    : TurnedProduct<TileShape, WarpLayout, Instruction, A, B, Stages, Matrices, sizeof(typename B::Element) == 1> {
  using Base = typename RegisterProduct::TurnedProduct;
  using Pipeline = typename Base::Pipeline;
  using PipelineState = typename Base::PipelineState;
  using Wide = RegisterOperand<B, Base::kRun, Base::WarpStrip::kColumns, Base::kSums>;
  static constexpr int kTileM = Base::kTileM, kTileN = Base::kTileN, kTileK = Base::kTileK;
  static constexpr int kThreads = 32 * Base::kWarps, kMmaM = Base::kMmaM, kWords = Wide::kWords;
  static constexpr bool kSplit = How == Summing::kSplit, kPromotes = How != Summing::kPlain;
  static_assert(kTileK * sizeof(typename A::Element) == 128);

  // The team shares two buffers for A's remainders, because its warps finish reading one at different times.
  static constexpr int kRemainders = kSplit ? 2 : 0;
  struct alignas(128) Storage {
    cute::array<typename A::Element, (Stages + kRemainders) * kTileM * kTileK> smem_A;
    cute::array<typename B::Element, Stages * kTileN * kTileK> smem_B;
  };

  template <class Accumulators>
  static __device__ void multiply(Pipeline& pipeline, PipelineState state, Storage& storage, Accumulators& accumulators,
                                  int k_count, int thread) {
    using namespace cute;
    MMA_Atom<Instruction> mma;
    const Tensor a = Base::template descriptors<Stages + kRemainders>(storage.smem_A.data());
    const int warp = uniform(thread / 32);
    auto stage_sums = Base::make_accumulators();
    auto& sums = kPromotes ? stage_sums : accumulators;
    const auto spare = [](const PipelineState& at) { return Stages + at.count() % 2; };
    const auto await = [&](const PipelineState& at) {
      pipeline.consumer_wait(at);
      if constexpr (kSplit) split_a(storage, at.index(), spare(at), thread);
    };
    const auto start = [&](uint32_t (&words)[kWords], int buffer, bool afresh) {
      using Element = typename B::Element;
      const Tensor b = make_tensor(make_rmem_ptr(reinterpret_cast<Element*>(&words[0])),
                                   Shape<Int<16 / sizeof(Element)>, Int<kMmaM>, _4>{});
      warpgroup_arrive();
      CUTE_UNROLL
      for (int step = 0; step < 4; ++step) {
        mma.accumulate_ = afresh && step == 0 ? GMMA::ScaleOut::Zero : GMMA::ScaleOut::One;
        gemm(mma, b(_, _, step), a(_, _, step, buffer), sums);
      }
      warpgroup_commit_batch();
    };
    clear(accumulators);
    if constexpr (kSplit) cutlass::arch::NamedBarrier::sync(kThreads, 0);  // the last tile may have used either buffer
    await(state);

    CUTE_NO_UNROLL
    for (int k = 0; k < k_count; ++k) {
      const PipelineState now = state;
      uint32_t parts[kWords], remainders[kWords];
      Wide::read(storage.smem_B.data() + now.index() * kTileN * kTileK, warp, parts);
      CUTE_UNROLL
      for (uint32_t& part : parts) warpgroup_fence_operand(part);
      warpgroup_fence_operand(sums);
      if constexpr (kSplit) {  // Small terms go first. B is split under the first product, and the next A under the
                               // rest.
        cutlass::arch::NamedBarrier::sync(kThreads, 0);
        start(parts, spare(now), true);
        CUTE_UNROLL
        for (int i = 0; i < kWords; ++i) warpgroup_fence_operand(remainders[i] = remainder_of(parts[i]));
        start(remainders, now.index(), false);
      }
      start(parts, now.index(), How == Summing::kPromoted);
      if (k + 1 < k_count) ++state, await(state);
      warpgroup_wait<0>();
      warpgroup_fence_operand(sums);
      pipeline.consumer_release(now);
      if constexpr (kPromotes) {
        CUTE_UNROLL
        for (int i = 0; i < size(sums); ++i) accumulators(i) += sums(i);
      }
    }
  }

  template <class Accumulators>
  static __device__ void drain(Pipeline&, PipelineState, Accumulators& accumulators, int) {
    Base::turn(accumulators);
  }

 private:
  // Each remainder goes to the place that its element has, so the swizzle does not matter.
  static __device__ void split_a(Storage& storage, int stage, int spare, int thread) {
    constexpr int kVectors = kTileM * kTileK / 4;
    auto* vectors = reinterpret_cast<uint4*>(storage.smem_A.data()) + thread;
    CUTE_UNROLL
    for (int i = 0; i < kVectors; i += kThreads) {
      if (i + kThreads > kVectors && i + thread >= kVectors) break;
      const uint4 x = vectors[stage * kVectors + i];
      vectors[spare * kVectors + i] = {remainder_of(x.x), remainder_of(x.y), remainder_of(x.z), remainder_of(x.w)};
    }
    cutlass::arch::fence_view_async_shared();
  }
};

}  // namespace codegen::sm90
