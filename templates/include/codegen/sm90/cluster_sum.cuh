// Adds up the sums of a cluster's blocks along K, through distributed shared memory and always in the same order.
//
// The blocks finish a tile's strips in turn. The same warp of each other block writes its sums straight into the
// finisher's shared memory, so no block waits for any but the data that it needs.
#pragma once

#include <codegen/sm90/ring.cuh>
#include <codegen/strip.cuh>

namespace codegen::sm90 {

template <class Mainloop>
class ClusterSum {
  static constexpr int kParts = Mainloop::kClusterK, kPlane = Mainloop::kClusterM * Mainloop::kClusterN;
  static constexpr int kWarps = Mainloop::kWarps, kFragments = Mainloop::WarpStrip::kFragments * Mainloop::kSums;

 public:
  struct Storage {
    Fragment parts[cute::ceil_div(kWarps, kParts)][kParts - 1][kFragments][32];
    // A finisher's says that the parts are there, and a sender's that its part has been read.
    alignas(128) Barrier barriers[kWarps];

    __device__ void init() {
      CUTE_UNROLL
      for (Barrier& barrier : barriers) barrier.init(1);
    }
  };

  static __device__ bool finishes(int warp) { return unsigned(warp) % kParts == Mainloop::block_k(); }

  // For each strip that is inside the output. A sender waits too, so it neither leaves nor sends again too soon.
  __device__ void operator()(Fragment* sums, Storage& storage, unsigned warp) {
    Barrier& barrier = storage.barriers[warp];
    auto& parts = storage.parts[warp / kParts];
    const int own = Mainloop::block_k(), finisher = warp % kParts;
    if (own != finisher) {
      send(sums, &parts[own - (own > finisher)][0][lane_index()], barrier, rank(finisher));
    } else if (lane_index() == 0) {
      barrier.arrive_and_expect_tx(sizeof(parts));
    }
    barrier.wait(phase_);
    phase_ ^= 1;
    if (own != finisher) return;
    CUTE_UNROLL
    for (const auto& part : parts) {
      CUTE_UNROLL
      for (int i = 0; i < kFragments; ++i) add<Mainloop::kIntegerSums>(sums[i], part[i][lane_index()]);
    }
    __syncwarp();
    barrier.arrive(rank(lane_index()), lane_index() < kParts && lane_index() != own);
  }

 private:
  static __device__ int rank(int block_k) { return block_k * kPlane + blockIdx.x % kPlane; }

  static __device__ void send(const Fragment* sums, Fragment* part, Barrier& barrier, int block) {
    const uint32_t target = cute::set_block_rank(cute::cast_smem_ptr_to_uint(part), block);
    const uint32_t signal = cute::set_block_rank(cute::cast_smem_ptr_to_uint(&barrier), block);
    CUTE_UNROLL
    for (int i = 0; i < kFragments; ++i) {
      const float (&x)[4] = sums[i].values;
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                       target + i * 32 * int(sizeof(Fragment))),
                   "r"(signal), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
                   : "memory");
    }
  }

  int phase_ = 0;
};

// For a cluster that has one block along K.
struct NoClusterSum {
  struct Storage {
    __device__ void init() {}
  };

  static __device__ bool finishes(int) { return true; }
  __device__ void operator()(Fragment*, Storage&, int) {}
};

}  // namespace codegen::sm90
