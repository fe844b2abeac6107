// A B of 4-bit floats, MXFP4 or NVFP4. Its codes are in slabs as `codes.cuh` has them, and so is what it offers.
//
// Moving a code's bits to the foot of a 16-bit float's exponent gives its value times 2^-126 in bf16, or 2^-14 in fp16.
// One multiplication then undoes that and applies the group's scale, exactly. The stored scales are relative to a
// multiplier for each column, which keeps them within both types, and which `scales.cuh` applies to the sums.
#pragma once

#include <codegen/codes.cuh>

namespace codegen {

// A scale is a byte: with groups of 32 an exponent, and with groups of 16 five bits of exponent and three of fraction.
template <class Element_, int Group, int Run>
struct Float4Codes {
  using Element = Element_;
  using Factor = uint32_t;  // the scales of four groups
  static constexpr int kDepth = 128, kGroups = kDepth / Group / 4, kPlanes = 1, kRun = Run, kSlabs = 1;

  struct alignas(128) Stage {
    uint4 codes[kSlabs][Run][4];
    Factor factors[kGroups][kPlanes][Run];
  };

  static __device__ int first_group(const PackedCodes&, int k) { return k * kGroups; }

  class Reader {
   public:
    __device__ void read(const Stage& stage, int column, int part, uint32_t (&pairs)[4]) {
      if (part == 0) codes_ = stage.codes[0][column][lane_index() % 4];
      if (part * kGroups % 4 == 0) scales_ = stage.factors[part * kGroups / 4][0][column];
      // Three pairs are each a rotation of the word. The last has the bits that those leave.
      const uint32_t word = (&codes_.x)[part];
      const uint32_t bits[] = {word << 6 & kCode, word << 2 & kCode, __funnelshift_r(word, word, 4) & kCode,
                               (word & 0x81808180) | (word >> 8 & 0x00400040)};
      CUTE_UNROLL
      for (int j = 0; j < 4; ++j) {
        const uint32_t values = kHalf ? bits[j] * 9 & 0x8E008E00 : bits[j], scale = twice((32 * part + 8 * j) / Group);
        reinterpret_cast<Pair&>(pairs[j]) =
            __hmul2(reinterpret_cast<const Pair&>(values), reinterpret_cast<const Pair&>(scale));
      }
    }

   private:
    static constexpr bool kHalf = cute::is_same_v<Element, half_t>;
    using Pair = cute::conditional_t<kHalf, __half2, __nv_bfloat162>;
    static constexpr uint32_t kCode =
        0x81C081C0;  // bf16's sign, its last two bits of exponent, and its first of fraction

    // A group's scale in both halves of a word.
    __device__ uint32_t twice(int group) const {
      constexpr int kRebias = 224;  // from bf16's exponent to fp16's, with what the codes' own differ by
      const int byte = __byte_perm(scales_, 0, 0x4440 + group % 4);
      if constexpr (Group == 32) return kHalf ? ::max(byte - kRebias, 0) * 0x04000400u : byte * 0x00800080u;
      return kHalf ? byte * 0x00800080u : byte * 0x00100010u + kRebias * 0x00800080u;
    }

    uint4 codes_;
    Factor scales_;
  };
};

}  // namespace codegen
