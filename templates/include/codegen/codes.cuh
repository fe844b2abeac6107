// A quantized B: how it lies in memory and in a stage, and how its codes become 16-bit weights.
//
// The codes are in slabs, [slab][column][64 bytes], so a tile's part of a slab is contiguous. Each of the four threads
// that share a column reads 16 of its bytes, which are the codes that the instruction wants from that thread.
#pragma once

#include <codegen/strip.cuh>
//
#include <cutlass/gemm/gemm.h>

namespace cutlass {
using namespace cute;  // which the next header takes for granted, like the last
}
#include <cutlass/detail/collective/mixed_input_utils.hpp>

namespace codegen {

// All that a kernel knows of one, but for where its factors are. Those go by [matrix][group][plane][column]. The planes
// are zeros, scales and offsets, and the first or the last may be absent.
struct PackedCodes {
  const char* codes;
  int first_plane;
  int group_shift;  // from 128 along K to their group, where that is longer
  int columns, slabs;
  int repeat, count;  // each of `count` matrices serves `repeat` batches in turn

  __device__ int matrix(unsigned batch) const { return count == 1 ? 0 : batch / repeat % count; }

  __device__ const char* at(int matrix, int slab, int column) const {
    return codes + ((int64_t(matrix) * slabs + slab) * columns + column) * 64;
  }
};

// Run columns, by Depth along K. Groups that are longer than 128 have a Group of 128.
template <class Element_, int Bits, int Group, int Run, int Depth = 128>
struct Codes {
  using Element = Element_;
  using Factor = Element;
  static constexpr int kDepth = Depth, kGroups = cute::max(Depth / Group, 1), kPlanes = 3, kRun = Run;
  static constexpr int kSlabs = Depth * Bits / 512;
  static constexpr int kWords = Bits / 4, kPairs = 16 / Bits;  // of a thread's codes: in a part, and in a word

  struct alignas(128) Stage {
    uint4 codes[kSlabs][Run][4];
    Factor factors[kGroups][kPlanes][Run];
  };

  static __device__ int first_group(const PackedCodes& b, unsigned k) {
    return Group < 128 ? k * kGroups : k / (128 / Depth) >> b.group_shift;
  }

  // Those of one group of one column.
  class Factors {
   public:
    // `twice(plane)` gives a word that has that factor in both halves.
    template <class Twice>
    static __device__ Factors of(const Twice& twice) {
      const uint32_t words[]{twice(0), twice(1), twice(2)};
      const auto* pairs = reinterpret_cast<const Pair*>(words);
      alignas(Pair) const Element bias[]{Element(kBias), Element(kBias)};
      Factors factors;
      factors.zero_ = __hadd2(pairs[0], reinterpret_cast<const Pair&>(bias));
      factors.scale_ = pairs[1], factors.offset_ = pairs[2];
      return factors;
    }

    // A part is 32 along K, of which a thread has four pairs. The subtraction is exact, so a weight is rounded once.
    __device__ void apply(const uint4& codes, int part, uint32_t (&pairs)[4]) const {
      CUTE_UNROLL
      for (int i = 0; i < kWords; ++i) {
        alignas(16) Pair values[kPairs];
        widen((&codes.x)[(part * kWords + i) % 4], values);
        CUTE_UNROLL
        for (int j = 0; j < kPairs; ++j) {
          reinterpret_cast<Pair&>(pairs[i * kPairs + j]) = __hfma2(__hsub2(values[j], zero_), scale_, offset_);
        }
      }
    }

   private:
    using Pair = cute::conditional_t<cute::is_same_v<Element, half_t>, __half2, __nv_bfloat162>;
    static constexpr bool kHalf = cute::is_same_v<Element, half_t>;
    static constexpr float kBias = Bits == 8 ? -128 : kHalf ? 1024 : 128;  // of what widen() gives

    // A word has the first codes of its pairs in its lower half. Nibbles become the last bits of a power of two, as in
    // CUTLASS's converter, but that power is left to be subtracted with the zero point.
    static __device__ void widen(uint32_t word, Pair (&values)[kPairs]) {
      using namespace cute;
      if constexpr (Bits == 8) {
        cutlass::LayoutAwareConvert(make_tensor(recast_ptr<int8_t>(&word), Layout<Shape<_2, _2>, Stride<_2, _1>>{}),
                                    make_tensor(recast_ptr<Element>(&values[0]), Layout<_4>{}));
      } else {
        CUTE_UNROLL
        for (int j = 0; j < kPairs; ++j) {
          asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;"  // a & b | c
              : "=r"(reinterpret_cast<uint32_t&>(values[j]))
              : "r"(word >> 4 * j), "n"(kHalf ? 0x64006400 : 0x43004300));
        }
      }
    }

    Pair zero_, scale_, offset_;
  };

  // One thread's share of a column of a stage, which it reads from front to back.
  class Reader {
   public:
    __device__ void read(const Stage& stage, int column, int part, uint32_t (&pairs)[4]) {
      if (part * kWords % 4 == 0) codes_ = stage.codes[part * kWords / 4][column][lane_index() % 4];
      if (part * 32 % Group == 0) {
        const auto& planes = stage.factors[part * 32 / Group];
        factors_ = Factors::of([&](int plane) { return __byte_perm(planes[plane][column].raw(), 0, 0x1010); });
      }
      factors_.apply(codes_, part, pairs);
    }

   private:
    uint4 codes_;
    Factors factors_;
  };
};

}  // namespace codegen
