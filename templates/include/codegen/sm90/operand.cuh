// How TMA finds A or B, and how a tile of it lies in shared memory.
#pragma once

#include <codegen/sm90/descriptors.cuh>

namespace codegen::sm90 {

// TMA takes several times longer to fill a row that is out of bounds than to load one, so such rows are left out:
// `edge` is `map` with a box that ends with the matrix. The stage's other rows then hold anything, which only
// reaches parts of the output that are never stored.
struct TiledMatrix {
  const TensorMap *map, *edge;
  int batched;  // 0 where one matrix serves every batch

  __device__ int matrix(int batch) const { return batch; }

  template <class Operand>
  __device__ void prefetch(int extent) const {
    if (!Operand::kKMajor || extent >= Operand::kOuter) cute::prefetch_tma_descriptor(map);
    if (Operand::kKMajor && extent % Operand::kOuter != 0) cute::prefetch_tma_descriptor(edge);
  }
};

// A or B as TMA sees it: boxes of Inner contiguous elements by Outer rows. Inner fixes the swizzle.
template <class Element_, Major Order, int Inner, int Outer>
struct TiledOperand {
  using Element = Element_;
  using Matrix = TiledMatrix;
  static constexpr bool kKMajor = Order == Major::K;
  static constexpr int kInner = Inner, kOuter = Outer;

  // Of a stage, when `inside` of its Extent rows or columns are in bounds.
  template <int Extent, int Depth>
  static __device__ int loaded_bytes(int inside) {
    inside = ::max(0, ::min(inside, Extent));
    return (kKMajor ? inside : (inside + Inner - 1) / Inner * Inner) * Depth * sizeof(Element);
  }

  template <int Extent, int Depth>
  using Stages = Descriptors<Element, Order, Inner, Extent, Depth>;

  using Stride =
      cute::conditional_t<kKMajor, cute::Stride<int64_t, cute::_1, int64_t>, cute::Stride<cute::_1, int64_t, int64_t>>;
};

}  // namespace codegen::sm90
