// The layouts that TMA writes and wgmma reads: slabs whose rows are Inner contiguous elements, swizzled.
#pragma once

#include <codegen/prelude.cuh>

namespace codegen::sm90 {

using TensorMap = cute::TmaDescriptor;
using Major = cute::GMMA::Major;

template <class Element, Major Order, int Inner>
constexpr auto swizzle_atom() {
  using namespace cute::GMMA;
  constexpr int kBytes = Inner * sizeof(Element);
  if constexpr (kBytes == 128) return Layout_SW128_Atom<Element, Order>{};
  if constexpr (kBytes == 64) return Layout_SW64_Atom<Element, Order>{};
  if constexpr (kBytes == 32) return Layout_SW32_Atom<Element, Order>{};
  if constexpr (kBytes == 16) return Layout_INTER_Atom<Element, Order>{};
}

// The swizzle spans one row, and `slab` starts where its pattern does.
template <class T, int RowBytes>
__device__ T& swizzled(void* slab, int row, int byte) {
  const int offset = row * RowBytes + byte;
  return *reinterpret_cast<T*>(static_cast<char*>(slab) + (offset ^ (offset >> 3 & (RowBytes - 16))));
}

}  // namespace codegen::sm90
