// Multiplies fp8 by 4-bit codes, as `nibbles.cuh` describes. Each group is summed on its own.
#pragma once

#include <codegen/nibbles.cuh>
#include <codegen/sm80/quantized_product.cuh>
//
#include <cutlass/arch/mma.h>

namespace codegen::sm80 {

template <class TileShape, class WarpLayout, class A, class B, int Stages, int Matrices>
struct NibbleProduct : QuantizedProduct<TileShape, WarpLayout, A, B, Stages, Matrices> {
  using Quantized = typename NibbleProduct::QuantizedProduct;
  using Base = typename Quantized::Base;
  using Stage = typename Quantized::Stage;

  template <class CursorA, class Arguments, class RowSums>
  static __device__ void multiply(CursorA a, const Arguments& in, const TileWork& work,
                                  typename Quantized::Storage& storage, typename Base::Sums& sums, RowSums& row_sums) {
    const int warp = uniform(threadIdx.x / 32);
    Quantized::take_stages(a, in, work, storage, sums, [&](Stage& stage) {
      CUTE_UNROLL
      for (int group = 0; group < B::kGroups; ++group) multiply_group(stage, group, warp, row_sums, sums);
      row_sums.advance();
    });
  }

 private:
  using Instruction = cutlass::arch::Mma<cutlass::gemm::GemmShape<16, 8, 32>, 32, typename A::Element,
                                         cutlass::layout::RowMajor, cutlass::float_e4m3_t, cutlass::layout::ColumnMajor,
                                         float, cutlass::layout::RowMajor, cutlass::arch::OpMultiplyAdd>;

  template <class RowSums>
  static __device__ void multiply_group(Stage& stage, int group, int warp, const RowSums& row_sums,
                                        typename Base::Sums& sums) {
    constexpr int kMmaM = Base::kRows / 16, kRun = Base::WarpStrip::kMmaN, kParts = B::kGroupParts;
    const auto read_a = stage.a.as_a(Base::strip_row(warp));
    Block a[kMmaM][kParts];
    float rows[2 * kMmaM];
    CUTE_UNROLL
    for (int i = 0; i < 2 * kMmaM; ++i) rows[i] = row_sums.rows(group)[8 * i + fragment_row()].value();
    CUTE_UNROLL
    for (int i = 0; i < kMmaM * kParts; ++i) {
      read_a(i / kParts * 16, (group * kParts + i % kParts) * 16, a[i / kParts][i % kParts]);
    }
    CUTE_UNROLL
    for (int n = 0; n < Base::kColumns / 8; ++n) {
      const auto& b = stage.b[n / kRun];
      const int first = Base::strip_column(warp) + n % kRun * 8;
      const uint4 codes = b.codes[0][first + fragment_row()][lane_index() % 4];
      const typename B::Factors factors[]{B::factors(b, group, first + fragment_column(), row_sums),
                                          B::factors(b, group, first + fragment_column() + 1, row_sums)};
      CUTE_UNROLL
      for (int slice = 0; slice < kMmaM; ++slice) {
        typename Instruction::FragmentC products;
        products.clear();
        CUTE_UNROLL
        for (int part = 0; part < kParts; ++part) {
          const int at = group * kParts + part;
          const uint32_t words[]{B::operand(codes, at, 0), B::operand(codes, at, 1)};
          Instruction{}(products, reinterpret_cast<const typename Instruction::FragmentA&>(a[slice][part]),
                        reinterpret_cast<const typename Instruction::FragmentB&>(words), products);
        }
        CUTE_UNROLL
        for (int i = 0; i < 4; ++i) factors[i % 2].add(sums[slice][n].values[i], products[i], rows[2 * slice + i / 2]);
      }
    }
  }
};

}  // namespace codegen::sm80
