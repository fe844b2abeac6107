// Multiplies tiles of A and B that are both in shared memory, with CUTLASS's collective.
#pragma once

#include <codegen/sm90/operand.cuh>
#include <codegen/strip.cuh>
//
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>

namespace codegen::sm90 {

// `Descriptors` knows how a stage is swizzled, so the collective needs its layout only for its size. Tiling a real atom
// would take a tenth of the compile.
struct AnyStride {};
using StageAtom = cute::Layout<cute::Shape<cute::_1, cute::_1>, cute::Stride<AnyStride, AnyStride>>;

template <class Shape, class Order>
constexpr auto tile_to_shape(const StageAtom&, const Shape&, const Order&) {
  return cute::Layout<Shape>{};
}

// With two Matrices, each warpgroup has `gate` columns, then the matching `up` columns.
template <class TileShape, class WarpLayout, class Instruction, class A_, class B_, int Stages, int Matrices>
struct SharedProduct {
  using A = A_;
  using B = B_;
  static constexpr int kTileM = cute::get<0>(TileShape{}), kTileN = cute::get<1>(TileShape{});
  static constexpr int kTileK = cute::get<2>(TileShape{});
  static constexpr int kGroupsM = cute::size<0>(WarpLayout{}) / 4, kGroupsN = cute::size<1>(WarpLayout{});
  static constexpr int kSums = Matrices;                  // for each element of the output
  static constexpr int kRun = kTileN / kGroupsN / kSums;  // adjacent columns of the tile that are adjacent in B
  static constexpr int kWarps = cute::size(WarpLayout{});
  // A warpgroup's columns take kMmaN instructions.
  static constexpr int kWidth = cute::get<1>(typename cute::MMA_Atom<Instruction>::Shape_MNK{});
  static constexpr int kMmaN = kTileN / kGroupsN / kWidth;
  using WarpStrip = Strip<kTileM / (64 * kGroupsM), 64 * kGroupsM, kRun>;

  // As much of a cute::TiledMMA as the collective uses, for warpgroups that go along M first.
  struct TiledMma : cute::MMA_Atom<Instruction> {
    struct Slice {
      unsigned group;

      template <class Tiles>
      __device__ auto partition_A(const Tiles& tiles) const {
        return A::template Stages<kTileM, kTileK>::template of<Stages, WarpStrip::kMmaM, WarpStrip::kMmaStride>(
            cute::raw_pointer_cast(tiles.data()), group % kGroupsM * 64);
      }
      template <class Tiles>
      __device__ auto partition_B(const Tiles& tiles) const {
        return B::template Stages<kTileN, kTileK>::template of<Stages, kMmaN, kWidth>(
            cute::raw_pointer_cast(tiles.data()), kGroupsN > 1 ? group / kGroupsM * kSums * kRun : 0);
      }
      template <class Tensor>
      static __device__ Tensor make_fragment_A(Tensor descriptors) {
        return descriptors;
      }
      template <class Tensor>
      static __device__ Tensor make_fragment_B(Tensor descriptors) {
        return descriptors;
      }
    };

    static __device__ Slice get_slice(unsigned thread) { return {thread / 128}; }
    friend constexpr int size(TiledMma) { return 32 * kWarps; }
  };

  // Only its load side needs the cluster, and it would insist that the cluster divides the tile.
  using Collective =
      cutlass::gemm::collective::CollectiveMma<cutlass::gemm::MainloopSm90TmaGmmaWarpSpecialized<Stages>, TileShape,
                                               typename A::Element, typename A::Stride, typename B::Element,
                                               typename B::Stride, TiledMma, cute::SM90_TMA_LOAD, StageAtom, void,
                                               cute::identity, cute::SM90_TMA_LOAD, StageAtom, void, cute::identity>;
  using Pipeline = typename Collective::MainloopPipeline;
  using PipelineState = typename Collective::PipelineState;
  using Storage = typename Collective::TensorStorage;
  using Sum = typename TiledMma::ValTypeC;
  static constexpr bool kIntegerSums = !cute::is_same_v<Sum, float>;

  static_assert(kTileM % (64 * kGroupsM) == 0, "the warpgroups must divide the tile's rows");
  static_assert(kTileN == kGroupsN * kMmaN * kWidth, "the instruction must divide a warpgroup's columns");

  // Where a warp's strip starts in the tile.
  static __device__ int strip_row(int warp) { return warp % (4 * kGroupsM) * 16; }
  static __device__ int strip_column(int warp) { return warp / (4 * kGroupsM) * kRun; }

  static __device__ auto make_accumulators() {
    using namespace cute;  // partition_fragment_C gives this shape too, but takes a second to compile
    return make_tensor<Sum>(Shape<Shape<_2, _2, Int<kTileN / kGroupsN / 8>>, Int<kTileM / kGroupsM / 64>, _1>{});
  }

  // Issues every multiplication; the last ones are still running on return.
  template <class Accumulators>
  static __device__ void multiply(Pipeline& pipeline, PipelineState state, Storage& storage, Accumulators& accumulators,
                                  int k_count, int thread) {
    // mma() never reads its Params. A reference leaves the type incomplete, and it is slow to instantiate.
    const auto& unused = *reinterpret_cast<const typename Collective::Params*>(&storage);
    Collective{}.mma(pipeline, state, accumulators, k_count, thread, storage, unused);
  }

  // The same, with `between(step)` called at Steps even intervals, while an iteration's multiplications run.
  static constexpr bool kTakesSteps = true;
  template <int Steps, bool Staggers, class Accumulators, class Between>
  static __device__ void multiply_in_steps(Pipeline& pipeline, PipelineState state, Storage& storage,
                                           Accumulators& accumulators, int k_count, int thread,
                                           const Between& between) {
    using namespace cute;
    TiledMma mma;
    const auto slice = mma.get_slice(uniform(thread / 128) * 128);
    const Tensor a = slice.partition_A(storage.smem_A);
    const Tensor b = slice.partition_B(storage.smem_B);
    PipelineState released = state;
    // Of two warpgroups, the first runs its last iterations while the second waits. So each one's epilogue falls partly
    // under the other's multiplications. A short K would let the first come round again before the second had waited.
    constexpr int kLead = cute::min(Stages - 1, 3);
    const bool staggers = Staggers && kWarps == 8 && k_count > 2 * Stages;
    const int pause = staggers && uniform(thread / 128) ? k_count - kLead : -1;
    int k = 0;
    CUTE_UNROLL
    for (int step = 0; step <= Steps; ++step) {
      CUTE_NO_UNROLL
      for (const int end = unsigned(k_count) * (step + 1) / (Steps + 1); k < end; ++k, ++state) {
        if (k == pause) asm volatile("bar.sync 2, 256;");
        pipeline.consumer_wait(state);
        warpgroup_fence_operand(accumulators);
        warpgroup_arrive();
        CUTE_UNROLL
        for (int i = 0; i < size<2>(a); ++i) {
          mma.accumulate_ = i > 0 || k > 0 ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
          gemm(mma, a(_, _, i, state.index()), b(_, _, i, state.index()), accumulators);
        }
        warpgroup_commit_batch();
        warpgroup_wait<1>();
        warpgroup_fence_operand(accumulators);
        if (k > 0) pipeline.consumer_release(released), ++released;
      }
      if (step < Steps) between(step);
    }
    if (staggers && pause < 0) asm volatile("bar.arrive 2, 256;");
  }

  template <class Accumulators>
  static __device__ void drain(Pipeline& pipeline, PipelineState state, Accumulators& accumulators, int k_count) {
    Collective{}.mma_tail(pipeline, state, k_count);
    cute::warpgroup_fence_operand(accumulators);
  }
};

}  // namespace codegen::sm90
