// A quantized B: how it lies in memory and in a stage, and how its codes become 16-bit weights.
//
// The codes are in slabs, [slab][column][64 bytes], so a tile's part of a slab is contiguous. Each of the four threads
// that share a column reads 16 of its bytes, which are the codes that the instruction wants from that thread.
#pragma once

#include <codegen/strip.cuh>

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
  //
  // The integer unit is what limits conversion, so a code is only masked where it lies in its byte. As bf16, a byte
  // is that many of the least subnormal, and in fp16 it is added to 1024. One exact multiply-add turns that into the
  // code less its zero point, over kGain. So a weight is rounded once, by the multiply-add that follows.
  class Factors {
   public:
    // `factor(plane)` gives a word that has it in its lower half.
    template <class Read>
    static __device__ Factors of(const Read& factor) {
      const Pair zero = twice(factor(0));
      Factors factors;
      CUTE_UNROLL
      for (int place = 0; place < kPlaces; ++place) {
        factors.zeros_[place] = __hfma2(zero, constant(-1 / kGain), constant(kHalf ? -1024 * unit(place) : 0));
      }
      factors.scale_ = kHalf ? twice(factor(1)) : __hmul2(twice(factor(1)), constant(kGain));
      factors.offset_ = twice(factor(2));
      return factors;
    }

    // A part is 32 along K, of which a thread has four pairs. A word's lower half has its pairs' first codes.
    __device__ void apply(const uint4& codes, int part, uint32_t (&pairs)[4]) const {
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int place = i % kPlaces;
        const uint32_t bytes = (&codes.x)[(part * kWords + i / kPairs) % 4] >> i % kPairs / kPlaces * 8;
        Pair masked;
        asm("lop3.b32 %0, %1, %2, %3, 0x6A;"  // a & b ^ c, which the compiler would make two instructions
            : "=r"(reinterpret_cast<uint32_t&>(masked))
            : "r"(bytes), "r"(kMask << 4 * place), "r"(kFlipped));
        const Pair code = __hfma2(masked, constant(unit(place)), zeros_[place]);
        reinterpret_cast<Pair&>(pairs[i]) = __hfma2(code, scale_, offset_);
      }
    }

   private:
    static constexpr bool kHalf = cute::is_same_v<Element, half_t>;
    using Pair = cute::conditional_t<kHalf, __half2, __nv_bfloat162>;
    static constexpr int kPlaces = 8 / Bits;        // in a byte
    static constexpr float kGain = kHalf ? 1 : 64;  // bf16's least subnormal is 2^-133, and it has no 2^133
    static constexpr uint32_t kMask = ((1 << Bits) - 1) * 0x00010001;
    static constexpr uint32_t kFlipped = (kHalf ? 0x64006400 : 0) | (Bits == 8 ? 0x00800080 : 0);  // bytes are signed

    static __device__ constexpr float unit(int place) { return (kHalf ? 1 : 0x1p127f) / (place ? 16 : 1); }

    static __device__ Pair twice(uint32_t word) {
      const Pair& halves = reinterpret_cast<const Pair&>(word);
      if constexpr (kHalf) {
        return __low2half2(halves);
      } else {
        return __low2bfloat162(halves);
      }
    }
    static __device__ Pair constant(float value) { return twice(Element(value).raw()); }

    Pair zeros_[kPlaces], scale_, offset_;
  };

  // One thread's share of a column of a stage, which it reads from front to back.
  class Reader {
   public:
    __device__ void read(const Stage& stage, int column, int part, uint32_t (&pairs)[4]) {
      if (part * kWords % 4 == 0) codes_ = stage.codes[part * kWords / 4][column][lane_index() % 4];
      if (part * 32 % Group == 0) {
        const auto& planes = stage.factors[part * 32 / Group];
        factors_ = Factors::of([&](int plane) { return planes[plane][column].raw(); });
      }
      factors_.apply(codes_, part, pairs);
    }

   private:
    uint4 codes_;
    Factors factors_;
  };
};

}  // namespace codegen
