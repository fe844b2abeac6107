// Attention's two products for one warp of the decoding kernel, on mma.sync. K and V are read as TMA left them, and
// where they are fp8 they are widened in registers.
#pragma once

#include <codegen/attention/rows.cuh>
#include <codegen/attention/widening.cuh>
#include <codegen/sm80/slabs.cuh>
#include <codegen/swizzle.cuh>

namespace codegen::sm90 {

// The warp has 16 rows, and Keys keys of each block.
template <class Q, class K, class V, int Keys>
class DecodingProducts {
  using Element = typename Q::Element;
  using Stored = typename K::Element;
  static constexpr bool kNarrow = sizeof(Stored) == 1;
  using Weight = cute::conditional_t<kNarrow, half_t, Element>;  // fp8 becomes fp16 in one instruction

 public:
  using Scores = attention::Accumulators<1, Keys>;
  using Sums = attention::Accumulators<1, V::kWidth>;

  __device__ explicit DecodingProducts(int first_key) : first_key_(first_key) {}

  // A lane gets 4 adjacent columns of an fp8 K, where the instruction means two pairs that are 8 apart. Q does the
  // same.
  __device__ void hold_queries(Element* tile) {
    CUTE_UNROLL
    for (int i = 0; i < Q::kWidth / 4; ++i) {
      const int pair = i / 2 % 2, within = kNarrow ? 2 * (fragment_column() + pair) : fragment_column() + 8 * pair;
      queries_[i / 4][i % 4] = at<uint32_t, Q>(tile, i % 2 * 8 + fragment_row(), i / 4 * 16, within);
    }
  }

  __device__ Scores multiply_keys(Stored* tile) const {
    Scores scores{};
    CUTE_UNROLL
    for (int column = 0; column < K::kWidth; column += 2 * kVector) {
      CUTE_UNROLL
      for (int key = 0; key < Keys; key += 16) {
        uint32_t words[4];
        cute::SM75_U32x4_LDSM_N::copy(row_of<K>(tile, key, column), words[0], words[1], words[2], words[3]);
        CUTE_UNROLL
        for (int half = 0; half < 2; ++half) {
          float* sums = &scores(0, key / 4 + 2 * half);
          if constexpr (kNarrow) {
            const uint4 b = attention::widen<Element, Stored>({words[2 * half], words[2 * half + 1]});
            sm80::multiply_add<Element>(sums, queries_[column / 16], &b.x);
            sm80::multiply_add<Element>(sums, queries_[column / 16 + 1], &b.z);
          } else {
            sm80::multiply_add<Element>(sums, queries_[column / 16], words + 2 * half);
          }
        }
      }
    }
    return scores;
  }

  // The block's keys outside [begin, end) count as zeros, since they may hold NaN.
  __device__ void add_values(Scores& weights, Stored* tile, int begin, int end, Sums& sums) const {
    CUTE_UNROLL
    for (int key = 0; key < Keys; key += 16) {
      uint32_t a[4], live[2];
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        a[i] = attention::narrow_pair<Weight>(weights(i % 2, key / 4 + i / 2 * 2),
                                              weights(i % 2, key / 4 + i / 2 * 2 + 1));
      }
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int first = first_key_ + key + 8 * half + fragment_column();
        live[half] =
            (first >= begin && first < end ? 0xFFFFu : 0) | (first + 1 >= begin && first + 1 < end ? ~0xFFFFu : 0);
      }
      CUTE_UNROLL
      for (int column = 0; column < V::kWidth; column += 2 * kVector) {
        uint32_t words[4];
        cute::SM75_U16x8_LDSM_T::copy(row_of<V>(tile, key, column), words[0], words[1], words[2], words[3]);
        CUTE_UNROLL
        for (int i = 0; i < 2; ++i)
          add_vector(a, {words[i] & live[0], words[2 + i] & live[1]}, &sums(0, (column + i * kVector) / 4));
      }
    }
  }

  // The column of V that `sums(r, c)` belongs to.
  static __device__ int column(int c) {
    return kNarrow ? c / 4 * 16 + 2 * fragment_column() + c % 2 * 2 + c / 2 % 2 : Sums::column(c) + fragment_column();
  }

 private:
  static constexpr int kVector = 16 / sizeof(Stored);  // the columns of one of ldmatrix's rows

  // `within` is less than a vector's 32 bytes.
  template <class T, class Tile>
  static __device__ T& at(typename Tile::Element* tile, int row, int column, int within) {
    return swizzled<T, Tile::kSlabRowBytes>(tile + column / Tile::kInner * Tile::kInner * Tile::kRows, row,
                                            (column % Tile::kInner + within) * sizeof(*tile));
  }

  // This lane's, for an ldmatrix of 16 keys by two vectors.
  template <class Tile>
  __device__ const cute::uint128_t& row_of(Stored* tile, int key, int column) const {
    const int lane = lane_index();
    return at<cute::uint128_t, Tile>(tile, first_key_ + key + lane / 16 * 8 + lane % 8, column, lane / 8 % 2 * kVector);
  }

  // ldmatrix transposes pairs of bytes. So of fp8, the even columns make one fragment and the odd ones the next.
  static __device__ void add_vector(const uint32_t* weights, uint2 words, float* sums) {
    if constexpr (kNarrow) {
      const uint4 b = attention::widen<Weight, Stored>(
          {__byte_perm(words.x, words.y, 0x6420), __byte_perm(words.x, words.y, 0x7531)});
      sm80::multiply_add<Weight>(sums, weights, &b.x);
      sm80::multiply_add<Weight>(sums + 4, weights, &b.z);
    } else {
      sm80::multiply_add<Weight>(sums, weights, &words.x);
    }
  }

  int first_key_;
  uint32_t queries_[Q::kWidth / 16][4];
};

}  // namespace codegen::sm90
