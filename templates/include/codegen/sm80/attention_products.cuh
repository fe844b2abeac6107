// Attention's two kinds of product on mma.sync, for one warp's rows.
#pragma once

#include <codegen/attention/rows.cuh>
#include <codegen/sm80/slabs.cuh>

namespace codegen::sm80 {

// To 16 columns of every slice.
template <class Element, int MmaM, class Result>
__device__ void add_block(const Block (&a)[MmaM], const Block& b, int column, Result& result) {
  CUTE_UNROLL
  for (int i = 0; i < 2 * MmaM; ++i) {
    multiply_add<Element>(&result(i % MmaM * 2, column / 4 + i / MmaM * 2), a[i % MmaM], b + i / MmaM * 2);
  }
}

// scores += q k^T, over this many Columns.
template <class Element, int Columns, class Q, class K, class Rows, int MmaM, int Keys>
__device__ void add_scores(Q& q, K& k, Rows rows, attention::Accumulators<MmaM, Keys>& scores) {
  const auto read_q = q.as_a(rows.first);
  const auto read_k = k.as_b();
  CUTE_UNROLL
  for (int column = 0; column < Columns; column += 16) {
    Block a[MmaM];
    CUTE_UNROLL
    for (int slice = 0; slice < MmaM; ++slice) read_q(slice * Rows::kMmaStride, column, a[slice]);
    CUTE_UNROLL
    for (int key = 0; key < Keys; key += 16) {
      Block b;
      read_k(key, column, b);
      add_block<Element>(a, b, key, scores);
    }
  }
}

// Two fragments of scores lie as one block of the first operand does, so the weights never leave the registers.
template <class Element, int Columns, int MmaM, int Keys, class Reader, class Sums>
__device__ void add_values(attention::Accumulators<MmaM, Keys>& weights, const Reader& read_v, Sums& sums) {
  CUTE_UNROLL
  for (int key = 0; key < Keys; key += 16) {
    Block a[MmaM];
    CUTE_UNROLL
    for (int i = 0; i < 4 * MmaM; ++i) {
      const float* pair = &weights(i / 4 * 2, key / 4) + i % 4 * 2;
      a[i / 4][i % 4] = attention::narrow_pair<Element>(pair[0], pair[1]);
    }
    CUTE_UNROLL
    for (int column = 0; column < Columns; column += 16) {
      Block b;
      read_v(key, column, b);
      add_block<Element>(a, b, column, sums);
    }
  }
}

}  // namespace codegen::sm80
