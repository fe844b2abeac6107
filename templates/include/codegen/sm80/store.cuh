// Writes a strip to the output, 16 bytes a lane where its rows allow. Each warp has its own box, so that warps never
// wait for each other in the epilogue.
#pragma once

#include <codegen/store.cuh>

namespace codegen::sm80 {

template <class Element, int Columns>
class VectorStore : public BoxStore<Element, Columns> {
  using Base = BoxStore<Element, Columns>;

 public:
  struct Arguments : Output<Element> {};

  __device__ VectorStore(const Arguments& output, char* buffer) : Base(output), buffer_(buffer) {}

  // `compute(fragment)` is called for each fragment of the strip, in order.
  template <class Strip, class Compute>
  __device__ void write(const Strip& strip, Compute compute) const {
    static_assert(Strip::kColumns % Columns == 0, "boxes must divide the strip");
    CUTE_UNROLL
    for (int first = 0; first < Strip::kFragments; first += Columns / 8) {
      typename Base::Packed packed[Columns / 8];
      Base::compute_box(packed, first, compute);
      __syncwarp();
      Base::stage_pairs(packed, buffer_);
      __syncwarp();
      if (this->output_.mapped) {
        this->template scatter<uint4>(strip, buffer_, strip.first_row(first), strip.first_column(first));
      } else {
        this->template scatter<Element>(strip, buffer_, strip.first_row(first), strip.first_column(first));
      }
    }
  }

 private:
  char* buffer_;
};

}  // namespace codegen::sm80
