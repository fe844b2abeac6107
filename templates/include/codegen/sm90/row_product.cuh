// What the sums of A's rows add beside 4-bit codes, as `nibbles.cuh` describes. Over four groups that is itself a
// product, and one wgmma of bf16 adds it. Each lane of a quad holds one group's factors, and the group's four places
// along K pair each term of a factor with each term of a row's sum.
#pragma once

#include <codegen/sm90/descriptors.cuh>
#include <codegen/two_terms.cuh>

namespace codegen::sm90 {

// A warpgroup's, for one tile. For each four groups it loads, shares and multiplies, in that order.
template <class Instruction, int Slices, int Rows, int StageGroups>
class RowProduct {
 public:
  static constexpr int kGroups = 4, kStages = kGroups / StageGroups;

  // Every thread has rows to write, needed or not. A row's halves are alike, so the swizzle does not matter.
  using Tile = uint4[128 * cute::ceil_div(Rows, 128)][2];

  __device__ RowProduct(Tile* tiles, int thread) : team_(uniform(thread / 128)), tile_(tiles[team_]) {}

  // For the groups from `later` stages on. The sums come from L2, so this is done well ahead.
  template <class RowSums>
  __device__ void load(const RowSums& row_sums, int later) {
    CUTE_UNROLL
    for (int i = 0; i < kEach * kGroups; ++i) {
      const int group = i % kGroups;
      const TwoTerms* sums = row_sums.rows(group % StageGroups, later + group / StageGroups);
      (&sums_[i / kGroups].x)[group] = sums[own_row(i / kGroups)].word;
    }
  }

  __device__ void share() const {
    CUTE_UNROLL
    for (int i = 0; i < kEach; ++i) tile_[own_row(i)][0] = tile_[own_row(i)][1] = sums_[i];
    cutlass::arch::fence_view_async_shared();
    asm volatile("bar.sync %0, 128;" ::"r"(kFirstBarrier + team_) : "memory");
  }

  // A group that is not noted adds nothing.
  template <class Factors>
  __device__ void note(int group, const Factors (&factors)[2 * Slices]) {
    CUTE_UNROLL
    for (int half = 0; half < 2 * Slices; ++half) {
      factors_[half] = lane_index() % 4 == group ? factors[half].of_row : group ? factors_[half] : 0.0f;
    }
  }

  // Gives a function that starts the instruction, which belongs between an arrival and a commit.
  template <class Accumulators>
  __device__ auto prepare(Accumulators& accumulators) {
    using namespace cute;
    CUTE_UNROLL
    for (int i = 0; i < 4 * Slices; ++i) {
      warpgroup_fence_operand(terms_[i] = TwoTerms::of(factors_[i / 4 * 2 + i % 2]).twice(i % 4 < 2));
    }
    warpgroup_fence_operand(accumulators);
    return [&] {
      const Tensor terms = make_tensor(make_rmem_ptr(reinterpret_cast<bfloat16_t*>(terms_)), Shape<_8, Int<Slices>>{});
      const Tensor sums = Descriptors<bfloat16_t, Major::K, 16, Rows, 16>::template of<1>(tile_);
      gemm(MMA_Atom<Instruction>{}, terms, sums(_, _, 0, 0), accumulators);
    };
  }

 private:
  static constexpr int kEach = cute::ceil_div(Rows, 128), kFirstBarrier = 3;

  static __device__ int own_row(int i) { return 128 * i + threadIdx.x % 128; }

  int team_;
  Tile& tile_;
  uint4 sums_[kEach];
  float factors_[2 * Slices] = {};
  uint32_t terms_[4 * Slices];
};

}  // namespace codegen::sm90
