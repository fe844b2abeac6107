// How bulk copies load a stage of a quantized B.
#pragma once

#include <codegen/float4.cuh>
#include <codegen/sm90/operand.cuh>

namespace codegen::sm90 {

struct QuantizedMatrix : PackedCodes {
  const TensorMap* factors;  // an absent plane is out of bounds, which TMA fills with 0

  template <class Operand>
  __device__ void prefetch(int) const {
    cute::prefetch_tma_descriptor(factors);
  }
};

template <class Base>  // Codes or Float4Codes
struct QuantizedOperand : Base {
  using Stage = typename Base::Stage;
  using Matrix = QuantizedMatrix;
  static constexpr int kSlabs = Base::kSlabs, kInner = Base::kRun, kOuter = Base::kGroups;  // the factors' box

  template <int, int>
  static __device__ int loaded_bytes(int inside) {
    return inside > 0 ? kSlabs * slab_bytes(inside) + sizeof(Stage::factors) : 0;
  }

  // Loads stage `k` of one matrix from this column on, for the blocks in `mask`.
  template <bool Multicast>
  static __device__ void load(const Matrix& b, int matrix, int column, int inside, int k, Stage& stage, uint64_t* full,
                              uint16_t mask, uint64_t hint) {
    const int group = Base::first_group(b, k);
    CUTE_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      // A cluster along K may go past the last slab. Any finite codes will do there, since A is zeros.
      const char* source = b.at(matrix, ::max(::min(k * kSlabs + slab, b.slabs - 1), 0), column);
      if constexpr (Multicast) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
            " [%0], [%1], %2, [%3], %4, %5;" ::"r"(cute::cast_smem_ptr_to_uint(stage.codes[slab])),
            "l"(source), "r"(slab_bytes(inside)), "r"(cute::cast_smem_ptr_to_uint(full)), "h"(mask), "l"(hint)
            : "memory");
      } else {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            " [%0], [%1], %2, [%3], %4;" ::"r"(cute::cast_smem_ptr_to_uint(stage.codes[slab])),
            "l"(source), "r"(slab_bytes(inside)), "r"(cute::cast_smem_ptr_to_uint(full)), "l"(hint)
            : "memory");
      }
    }
    if constexpr (Multicast) {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(b.factors, full, mask, hint, stage.factors, column, -b.first_plane, group,
                                             matrix);
    } else {
      cute::SM90_TMA_LOAD_4D::copy(b.factors, full, hint, stage.factors, column, -b.first_plane, group, matrix);
    }
  }

 private:
  static __device__ int slab_bytes(int inside) { return 64 * ::min(inside, kInner); }
};

}  // namespace codegen::sm90
