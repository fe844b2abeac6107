// Attention's accumulators, as wgmma takes them and gives them.
#pragma once

#include <codegen/attention/rows.cuh>

namespace codegen::sm90 {

// A wgmma's accumulators lie as its register operand does, so the weights are the scores, narrowed in place.
template <class Scores>
struct Narrowed {
  uint32_t values[Scores::kCount / 2];
};

template <class Element, class Scores>
__device__ Narrowed<Scores> narrowed(const Scores& scores) {
  Narrowed<Scores> weights;
  CUTE_UNROLL
  for (int i = 0; i < Scores::kCount / 2; ++i) {
    weights.values[i] = attention::narrow_pair<Element>(scores.values[2 * i], scores.values[2 * i + 1]);
  }
  return weights;
}

// Keeps the compiler from moving work on these registers past the point of the call.
template <class Registers>
__device__ void fence(Registers& registers) {
  CUTE_UNROLL
  for (int i = 0; i < int(sizeof(Registers)) / 4; ++i) cute::warpgroup_fence_operand(registers.values[i]);
}

template <int MmaM, int Columns>
__device__ auto tensor(attention::Accumulators<MmaM, Columns>& result) {
  using namespace cute;
  return make_tensor(make_rmem_ptr(&result.values[0]), Shape<Shape<_2, _2, Int<Columns / 8>>, Int<MmaM>, _1>{});
}

}  // namespace codegen::sm90
