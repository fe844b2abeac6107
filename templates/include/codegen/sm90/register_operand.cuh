// Reads a warp's columns of a stage of B into the registers that wgmma takes as its first operand.
#pragma once

#include <codegen/sm90/operand.cuh>
#include <codegen/strip.cuh>
//
#include <cute/arch/copy_sm75.hpp>

namespace codegen::sm90 {

// A stage is 128 bytes of K: four steps of the instruction. It has Sums runs of Run columns, `gate` and then `up`, and
// a warp takes Columns of each. Those make slices of 16, and a thread holds four words for each step of each slice.
template <class B, int Run, int Columns, int Sums>
struct RegisterOperand {
  using Element = typename B::Element;
  static constexpr int kMmaM = Columns * Sums / 16, kWords = 16 * kMmaM;
  static constexpr bool kInterleaved = sizeof(Element) == 1;
  static_assert(!kInterleaved || (!B::kKMajor && Columns % 16 == 0));

  static __device__ void read(Element* stage, int warp, uint32_t (&words)[kWords]) {
    CUTE_UNROLL
    for (int i = 0; i < kWords; i += 4) {
      const int step = i / (4 * kMmaM), own = i / 4 % kMmaM * 16;
      if constexpr (kInterleaved) {
        read_bytes(down(stage, step), column(warp, own), words + i);
      } else if constexpr (B::kKMajor) {  // ldmatrix gives each thread 4 adjacent bytes, whatever they hold
        const unsigned lane = lane_index(), n = column(warp, own + (lane & 8)) + lane % 8;
        cute::SM75_U32x4_LDSM_N::copy(at<cute::uint128_t>(stage, n, 8 * step + lane / 16 * 4), words[i], words[i + 1],
                                      words[i + 2], words[i + 3]);
      } else {
        CUTE_UNROLL
        for (int j = 0; j < 4; ++j) {
          const unsigned n = column(warp, own + j % 2 * 8) + fragment_row();
          words[i + j] = at<uint32_t>(down(stage, step), n, j / 2 * 4 + lane_index() % 4);
        }
      }
    }
  }

 private:
  static constexpr int kRowBytes = B::kInner * sizeof(Element), kTileK = 128 / sizeof(Element);

  static __device__ unsigned column(int warp, int own) { return own / Columns * Run + warp * Columns + own % Columns; }

  // The swizzle of a row-major B repeats with every step, so one step's addresses serve them all.
  static __device__ Element* down(Element* stage, int step) { return stage + step * kTileK / 4 * B::kInner; }

  template <class T>
  static __device__ T& at(Element* stage, unsigned n, unsigned k) {
    if constexpr (B::kKMajor) return swizzled<T, kRowBytes>(stage, n, k * sizeof(Element));
    return swizzled<T, kRowBytes>(stage + n / B::kInner * B::kInner * kTileK, k, n % B::kInner * sizeof(Element));
  }

  // A word is 4 bytes along K. ldmatrix transposes pairs of bytes, so each of its words has 2 along K for 2 columns,
  // and two of them are shuffled into one for each column. Its rows 4 to 7 take their pairs along K in the other
  // order, which keeps a matrix's rows in different banks.
  static __device__ void read_bytes(Element* stage, unsigned n, uint32_t* words) {
    const unsigned lane = lane_index(), matrix = lane / 8, row = lane % 8;
    const unsigned k = matrix / 2 * 16 + row / 2 * 4 + (matrix % 2 ^ row / 4) * 2 + row % 2;
    uint32_t pairs[4];
    cute::SM75_U16x8_LDSM_T::copy(at<cute::uint128_t>(stage, n, k), pairs[0], pairs[1], pairs[2], pairs[3]);
    const unsigned even = lane % 4 < 2 ? 0x6420 : 0x2064;
    CUTE_UNROLL
    for (int j = 0; j < 4; ++j) words[j] = __byte_perm(pairs[j / 2 * 2], pairs[j / 2 * 2 + 1], even + j % 2 * 0x1111);
  }
};

}  // namespace codegen::sm90
