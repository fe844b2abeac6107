// Writes boxes to the outputs. Each warp has its own buffers and issues its own TMA stores, so that warps never wait
// for each other in the epilogue.
#pragma once

#include <codegen/sm90/descriptors.cuh>
#include <codegen/store.cuh>

namespace codegen::sm90 {

// A warp has up to Buffers boxes in flight, of any of the outputs. One that TMA cannot address is written by ordinary
// stores, and so is a tile's last slice if it has only 8 rows.
template <int BufferBytes, int Buffers, bool HalfSlice = false>
class TmaStore {
 public:
  static constexpr int kWarpBytes = Buffers * BufferBytes;

  __device__ explicit TmaStore(char* buffers) : buffers_(buffers) {}

  // TMA would write over the next group's rows, and cannot scatter.
  template <class Element, class Box, class Strip>
  __device__ void write(const Output<Element>& output, const Box& box, const Strip& strip, int row, int column) {
    stage(box, [&](char* buffer) {
      if constexpr (Strip::kGrouped) {
        if (!output.mapped) return Box::template scatter<Element>(output, strip, buffer, row, column);
        if (strip.order || row + 16 > strip.rows)
          return Box::template scatter<uint4>(output, strip, buffer, row, column);
      } else {
        if (!output.mapped || (HalfSlice && row + 16 > strip.rows))
          return Box::copy_rows(output, strip, buffer, row, column);
      }
      if (lane_index() == 0) cute::SM90_TMA_STORE_3D::copy(output.map, buffer, column, row, strip.output_batch());
    });
  }

  // Every box counts as a store, even one that TMA does not read, so that waiting for the oldest frees its buffer.
  template <class Box, class Read>
  __device__ void stage(const Box& box, const Read& read) {
    static_assert(Box::kBytes <= BufferBytes);
    char* buffer = buffers_ + next_ * BufferBytes;
    next_ = next_ + 1 == Buffers ? 0 : next_ + 1;
    cute::tma_store_wait<Buffers - 1>();
    __syncwarp();
    fill(box, buffer);
    cute::tma_store_fence();
    __syncwarp();
    read(buffer);
    cute::tma_store_arrive();
  }

  // The buffers must outlive the stores that read them.
  __device__ void drain() const { cute::tma_store_wait<0>(); }

 private:
  template <class Element, int Columns>
  static __device__ void fill(const Box<Element, Columns>& box, char* buffer) {
    const auto row = [&](int column) -> auto& {
      return box.template at<cute::uint128_t>(buffer, lane_index() % 16, column);
    };
    if constexpr (sizeof(Element) != 2) {
      box.stage_pairs(buffer);
    } else if constexpr (Columns == 8) {
      const auto* words = reinterpret_cast<const uint32_t*>(box.packed);
      cute::SM90_U32x2_STSM_N::copy(words[0], words[1], row(0));
    } else {
      CUTE_UNROLL
      for (int i = 0; i < Columns / 16; ++i) {
        const auto* words = reinterpret_cast<const uint32_t*>(box.packed + 2 * i);
        cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], row(16 * i + lane_index() / 16 * 8));
      }
    }
  }

  char* buffers_;
  int next_ = 0;
};

}  // namespace codegen::sm90
