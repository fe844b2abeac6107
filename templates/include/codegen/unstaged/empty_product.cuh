// The product of K = 0, for a kernel that is only its epilogue. Its sums are constants, so all of a warp's registers
// go to the operands, and its warps never meet.
#pragma once

#include <codegen/unstaged/plain_product.cuh>

namespace codegen::unstaged {

template <class TileShape, class WarpLayout, class Element, int Matrices>
struct EmptyProduct : Warps<TileShape, WarpLayout, Matrices> {
  using Arguments = typename PlainProduct<TileShape, WarpLayout, Element, Matrices>::Arguments;
  static constexpr int kSharedBytes = 0;

  __device__ EmptyProduct(const Arguments&, const TileWork&, int) {}
  __device__ void multiply(char*, typename EmptyProduct::Sums&) const {}
};

template <class Product, class Columns>
struct EmptyStrips : OwnStrips<Product, Columns> {
  template <class Then>
  static __device__ void arrange(Fragment* zeros, char*, int, bool wanted, const Then& then) {
    if (wanted) then(zeros);
  }
};

}  // namespace codegen::unstaged
