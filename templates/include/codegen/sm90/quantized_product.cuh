// Multiplies by a quantized B, which is converted in registers and never expanded in memory. A stage goes in chunks
// along K, and each is converted while tensor cores multiply the one before.
#pragma once

#include <codegen/sm90/quantized_operand.cuh>
#include <codegen/sm90/turned_product.cuh>

namespace codegen::sm90 {

template <class TileShape, class WarpLayout, class Instruction, class A, class B, int Stages, int Matrices>
struct QuantizedProduct : TurnedProduct<TileShape, WarpLayout, Instruction, A, B, Stages, Matrices, false> {
  using Base = typename QuantizedProduct::TurnedProduct;
  static constexpr int kMmaM = Base::kMmaM, kColumns = Base::WarpStrip::kColumns;
  // A chunk's parts of 32. Narrow instructions are short, so more of them go between two waits.
  static constexpr int kParts = Base::kTileM * kMmaM <= 64 && kMmaM == 1 && B::kDepth > 64 ? 2 : 1;
  static constexpr int kChunks = B::kDepth / 32 / kParts;
  static_assert(Base::kTileK == B::kDepth && Base::kRun == B::kInner);

  struct alignas(128) Storage {
    cute::array<typename A::Element, Stages * Base::kTileM * Base::kTileK> smem_A;
    typename B::Stage smem_B[Stages][Base::kSums];
  };

  // The last chunk is still running on return.
  template <class Accumulators>
  static __device__ void multiply(typename Base::Pipeline& pipeline, typename Base::PipelineState state,
                                  Storage& storage, Accumulators& accumulators, int k_count, int thread) {
    using namespace cute;
    const MMA_Atom<Instruction> mma;
    const Tensor a = Base::template descriptors<Stages>(storage.smem_A.data());
    const int column = first_column(thread);
    auto released = state;
    clear(accumulators);
    warpgroup_fence_operand(accumulators);

    CUTE_NO_UNROLL
    for (int k = 0; k < k_count; ++k, ++state) {
      typename B::Reader readers[2 * kMmaM];
      pipeline.consumer_wait(state);
      CUTE_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        uint32_t words[2 * kParts][kMmaM][4];  // by step of 16
        CUTE_UNROLL
        for (int part = 0; part < kParts; ++part) {
          convert</* pinned */ true>(readers, storage.smem_B[state.index()], column, chunk * kParts + part,
                                     words + 2 * part);
        }
        const Tensor b = make_tensor(make_rmem_ptr(reinterpret_cast<typename B::Element*>(words)),
                                     Shape<_8, Int<kMmaM>, Int<2 * kParts>>{});
        warpgroup_arrive();
        CUTE_UNROLL
        for (int step = 0; step < 2 * kParts; ++step) {
          gemm(mma, b(_, _, step), a(_, _, 2 * kParts * chunk + step, state.index()), Base::multiplied(accumulators));
        }
        warpgroup_commit_batch();
        warpgroup_wait<1>();
        // Halfway, because ptxas serialises the instructions if three chunks follow each other without a branch.
        if (chunk == kChunks / 2 - 1 && k > 0) pipeline.consumer_release(released), ++released;
      }
    }
  }

 protected:
  static __device__ int first_column(int thread) { return Base::strip_column(uniform(thread / 32)) + fragment_row(); }

  // This thread's weights for the two steps of a part. It has a reader for each 8 of its warp's columns.
  // Pinned ones are ready by this point, as the fence before a wgmma needs.
  template <bool Pinned>
  static __device__ void convert(typename B::Reader* readers, const typename B::Stage* stage, int column, int part,
                                 uint32_t (*words)[kMmaM][4]) {
    CUTE_UNROLL
    for (int half = 0; half < 2 * kMmaM; ++half) {
      uint32_t pairs[4];
      readers[half].read(stage[8 * half / kColumns], column + 8 * half % kColumns, part, pairs);
      CUTE_UNROLL
      for (int j = 0; j < 4; ++j) {
        uint32_t& word = words[j / 2][half / 2][j % 2 * 2 + half % 2] = pairs[j];
        if constexpr (Pinned) cute::warpgroup_fence_operand(word);
      }
    }
  }
};

}  // namespace codegen::sm90
