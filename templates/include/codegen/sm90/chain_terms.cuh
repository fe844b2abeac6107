// Takes a warpgroup's terms of the queries' gradient along their chains. A term is 64 by 64, and lies in shared memory
// and in scratch as the warpgroup's registers hold it. A warp of its own, the courier, moves it and does the waiting.
#pragma once

#include <codegen/attention/rows.cuh>
#include <codegen/attention_backward/chain.cuh>
#include <codegen/sm90/ring.cuh>

namespace codegen::sm90 {

class ChainTerms {
  using Chains = attention::backward::Chains;
  using Link = attention::backward::Link;
  using Named = cutlass::arch::NamedBarrier;

 public:
  using Term = attention::Accumulators<1, 64>;
  static constexpr int kVectors = Term::kCount / 4, kBarriers = 4;
  using Buffer = float4[kVectors * 128];

  __device__ ChainTerms(Buffer& buffer, int group) : buffer_(buffer), group_(group) {}

  // For the warpgroup. At the last link it adds the earlier terms to its own, and at any other it hands its own over.
  __device__ void pass(const Link& link, Term& term) const {
    float4* own = buffer_ + threadIdx.x % 128;
    Named::sync(kThreads, kReady + group_);
    if (!link.last) {
      CUTE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        own[128 * i] = {term.values[4 * i], term.values[4 * i + 1], term.values[4 * i + 2], term.values[4 * i + 3]};
      }
      cutlass::arch::fence_view_async_shared();
    } else if (link.follows) {
      CUTE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const float4 x = own[128 * i];
        term.values[4 * i] += x.x, term.values[4 * i + 1] += x.y, term.values[4 * i + 2] += x.z;
        term.values[4 * i + 3] += x.w;
      }
    }
    Named::arrive(kThreads, kDone + group_);
  }

  // For the courier. `next` gives the links in order. A term is announced a link later, so that the warpgroup has its
  // buffer back while the write is on its way.
  template <class Next>
  __device__ void carry(const Chains& chains, Barrier& fetched, Next next) const {
    int fetches = 0;
    for (Link link, sent{Link::kNoMoreBlocks}; (link = next()).slot != Link::kNoMoreTiles;) {
      const bool live = link.slot >= 0, waits = live && link.follows, takes = waits && link.last;
      float4* sum = chains.sums + int64_t(half(link)) * (kVectors * 128);
      if (live && !takes) Named::arrive(kThreads, kReady + group_);
      if (lane_index() == 0) {
        const bool clear = !waits || has_turn(chains, link);
        if (sent.slot >= 0) announce(chains, sent);
        while (!clear && !has_turn(chains, link)) __nanosleep(32);
        if (takes) fetch(sum, fetched), fetched.wait(fetches++ % 2);
      }
      __syncwarp();
      sent = link.last ? Link{Link::kNoMoreBlocks} : link;
      if (!live) continue;
      if (takes) Named::arrive(kThreads, kReady + group_);
      Named::sync(kThreads, kDone + group_);
      if (lane_index() == 0 && !link.last) send(sum, link.follows);
      __syncwarp();
    }
  }

 private:
  static constexpr int kThreads = 128 + 32, kReady = 0, kDone = 2;

  __device__ int half(const Link& link) const { return 2 * link.slot + group_; }

  __device__ bool has_turn(const Chains& chains, const Link& link) const {
    int passed;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(passed) : "l"(chains.passed(half(link))) : "memory");
    return passed >= link.place;
  }

  // A maximum, so that sequences which overlap, and so share a slot, cannot keep each other waiting.
  __device__ void announce(const Chains& chains, const Link& link) const {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    asm volatile("fence.proxy.async.global;" ::: "memory");
    asm volatile("red.release.gpu.global.max.s32 [%0], %1;" ::"l"(chains.passed(half(link))), "r"(link.place + 1)
                 : "memory");
  }

  __device__ void fetch(const float4* sum, Barrier& fetched) const {
    asm volatile("fence.proxy.async.global;" ::: "memory");
    fetched.arrive_and_expect_tx(sizeof(Buffer));
    cute::SM90_BULK_COPY_G2S::copy(sum, reinterpret_cast<uint64_t*>(&fetched), buffer_, sizeof(Buffer));
  }

  // Returns once the buffer has been read.
  __device__ void send(float4* sum, bool adds) const {
    if (adds) {
      asm volatile("fence.proxy.async.global;" ::: "memory");
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sum),
                   "r"(cute::cast_smem_ptr_to_uint(buffer_)), "n"(sizeof(Buffer))
                   : "memory");
    } else {
      cute::SM90_BULK_COPY_S2G::copy(buffer_, sum, sizeof(Buffer));
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();
  }

  Buffer& buffer_;
  int group_;
};

}  // namespace codegen::sm90
