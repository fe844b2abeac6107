// 4-bit codes under fp8 activations.
//
// A code's four bits, read as e4m3, are that code over 512. So masking a word gives the tensor cores their operand, and
// a group adds (512 * scale) * its sum, and (offset - zero * scale) * the sum of A's row over the group. The helper
// `sum_groups` finds those sums of A, and puts each 32 of its columns in the order that the masks give the codes in.
#pragma once

#include <codegen/codes.cuh>
#include <codegen/scales.cuh>
#include <codegen/two_terms.cuh>

namespace codegen {

// The stage of a weight for 16-bit activations, whose factors may be of either type.
template <int Group, int Run>
struct NibbleCodes : Codes<uint16_t, 4, Group, Run> {
  using Stage = typename NibbleCodes::Codes::Stage;
  static constexpr int kGroupParts = Group / 32;

  // A thread's 8 codes of 32 along K, as the instruction's first or second four.
  static __device__ uint32_t operand(const uint4& codes, int part, int second) {
    return (&codes.x)[part] >> 4 * second & 0x0F0F0F0F;
  }

  struct Factors {
    float of_product, of_row;

    __device__ void add(float& sum, float product, float row) const {
      sum = fmaf(product, of_product, fmaf(row, of_row, sum));
    }
  };

  template <class Sums>
  static __device__ Factors factors(const Stage& stage, int group, int column, const Sums& row_sums) {
    const auto plane = [&](int index) { return row_sums.factor(stage.factors[group][index][column]); };
    const float scale = plane(1), of_row = fmaf(-plane(0), scale, plane(2));
    return {512.0f * scale, row_sums.inside() ? of_row : 0.0f};
  }
};

struct RowSums {
  const TwoTerms* data;  // [group][batch][row], with room after the last row for a tile that hangs over
  int pitch, batch_rows;
  int half_factors;  // the weight's are fp16, and not bf16
};

template <class Mainloop>
struct SummedMainloop : Mainloop {
  struct Arguments : Mainloop::Arguments {
    RowSums row_sums;
  };
};

// Goes along K with a tile's iterations, beside the Scaler that applies A's own scales afterwards.
template <class Mainloop, class Scaler>
class RowSumReader : public Scaler {
 public:
  static constexpr bool kByStage = true;

  template <class Arguments>
  __device__ RowSumReader(const Arguments& in, const TileWork& work, int warp, int first, int step)
      : Scaler(in, work, warp, first, step), sums_(in.row_sums), stage_(first), step_(step) {
    row_ = work.batch * sums_.batch_rows + ::min(work.row + Mainloop::strip_row(warp), in.m);
    last_ = ::max(in.k - 1, 0) / kScaledDepth;
  }

  // Of a group of this stage or of a later one, from the strip's first row on.
  __device__ const TwoTerms* rows(int group, int later = 0) const {
    const int64_t line = ::min(stage_ + later * step_, last_) * Mainloop::B::kGroups + group;
    return sums_.data + line * sums_.pitch + row_;
  }

  __device__ float factor(uint16_t bits) const {
    return sums_.half_factors ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
  }

  // A cluster along K may go past the last stage.
  __device__ bool inside() const { return stage_ <= last_; }
  __device__ void advance() { stage_ += step_; }

 private:
  const RowSums& sums_;
  int stage_, step_, row_, last_;
};

template <class Mainloop, int Ahead>
struct ScalerFor<SummedMainloop<Mainloop>, Ahead> {
  using Type = RowSumReader<Mainloop, typename ScalerFor<Mainloop, Ahead>::Type>;
};

}  // namespace codegen
