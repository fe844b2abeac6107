// How a tile of A or B lies in shared memory.
#pragma once

#include <codegen/sm90/swizzle.cuh>

namespace codegen::sm90 {

// A or B as TMA sees it: boxes of Inner contiguous elements by Outer rows. Inner fixes the swizzle.
template <class Element_, Major Order, int Inner, int Outer>
struct TiledOperand {
  using Element = Element_;
  static constexpr bool kKMajor = Order == Major::K;
  static constexpr int kInner = Inner, kOuter = Outer;

  // For each step along K, when `inside` of a tile's `extent` rows or columns are in bounds.
  static __device__ int loaded_bytes(int inside, int extent) {
    inside = ::max(0, ::min(inside, extent));
    return (kKMajor ? inside : (inside + Inner - 1) / Inner * Inner) * sizeof(Element);
  }

  using SmemAtom = decltype(swizzle_atom<Element, Order, Inner>());
  using Stride =
      cute::conditional_t<kKMajor, cute::Stride<int64_t, cute::_1, int64_t>, cute::Stride<cute::_1, int64_t, int64_t>>;
};

}  // namespace codegen::sm90
