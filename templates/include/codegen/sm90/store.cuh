// Writes a strip to the output. Each warp has its own buffers and issues its own TMA stores, so that warps
// never wait for each other in the epilogue.
#pragma once

#include <codegen/sm90/descriptors.cuh>
#include <codegen/store.cuh>

namespace codegen::sm90 {

// A warp has up to Buffers boxes in flight. An output that TMA cannot address is written by ordinary stores.
template <class Element, int Columns, int Buffers>
class TmaStore : public BoxStore<Element, Columns> {
  using Base = BoxStore<Element, Columns>;
  using Base::kBoxBytes;
  using Base::output_;
  using Packed = typename Base::Packed;

 public:
  static constexpr int kWarpBytes = Buffers * kBoxBytes;

  struct Arguments : Output<Element> {
    const TensorMap* map;
  };

  __device__ TmaStore(const Arguments& output, char* buffers) : Base(output), map_(output.map), buffers_(buffers) {}

  // `compute(fragment)` is called for each fragment of the strip, in order.
  template <class Strip, class Compute>
  __device__ void write(const Strip& strip, Compute compute) {
    constexpr int kBoxFragments = Columns / 8;
    static_assert(Strip::kColumns % Columns == 0, "boxes must divide the strip");
    CUTE_UNROLL
    for (int first = 0; first < Strip::kFragments; first += kBoxFragments) {
      Packed packed[kBoxFragments];
      Base::compute_box(packed, first, compute);

      char* buffer = buffers_ + next_ * kBoxBytes;
      next_ = next_ + 1 == Buffers ? 0 : next_ + 1;
      cute::tma_store_wait<Buffers - 1>();
      __syncwarp();
      stage(packed, buffer);
      cute::tma_store_fence();
      __syncwarp();

      send(strip, buffer, strip.first_row(first), strip.first_column(first));
    }
  }

  // The buffers must outlive the stores that read them.
  __device__ void drain() const { cute::tma_store_wait<0>(); }

 private:
  template <class Strip>
  __device__ void send(const Strip& strip, char* buffer, int row, int column) const {
    if (!output_.mapped) {
      this->copy_rows(buffer, strip.batch, row, column);
    } else if (lane_index() == 0) {
      cute::SM90_TMA_STORE_3D::copy(map_, buffer, column, row, strip.batch);
      cute::tma_store_arrive();
    }
  }

  // TMA would write over the next group's rows, and cannot scatter. Every box counts as a store, even an empty one.
  template <class Plain>
  __device__ void send(const GroupStrip<Plain>& strip, char* buffer, int row, int column) const {
    if (!output_.mapped) {
      this->template scatter<Element>(strip, buffer, row, column);
    } else if (strip.order || row + 16 > strip.rows) {
      this->template scatter<uint4>(strip, buffer, row, column);
    } else if (lane_index() == 0) {
      cute::SM90_TMA_STORE_3D::copy(map_, buffer, column, row, 0);
    }
    cute::tma_store_arrive();
  }

  static __device__ void stage(const Packed (&packed)[Columns / 8], char* buffer) {
    const int lane = lane_index();
    if constexpr (sizeof(Element) != 2) {
      Base::stage_pairs(packed, buffer);
    } else if constexpr (Columns == 8) {
      const auto* words = reinterpret_cast<const uint32_t*>(packed);
      cute::SM90_U32x2_STSM_N::copy(words[0], words[1], Base::template at<cute::uint128_t>(buffer, lane % 16, 0));
    } else {
      CUTE_UNROLL
      for (int i = 0; i < Columns / 16; ++i) {
        const auto* words = reinterpret_cast<const uint32_t*>(packed + 2 * i);
        auto& target = Base::template at<cute::uint128_t>(buffer, lane % 16, 16 * i + lane / 16 * 8);
        cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], target);
      }
    }
  }

  const TensorMap* map_;
  char* buffers_;
  int next_ = 0;
};

}  // namespace codegen::sm90
