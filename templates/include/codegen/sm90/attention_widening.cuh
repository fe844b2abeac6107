// Where K and V are stored in fp8, TMA loads them into rings of their own, and one more warpgroup widens each block
// into the stage that the products read. Beside a Q of fp8, K is multiplied as it is, and only V is widened.
#pragma once

#include <codegen/attention/widening.cuh>
#include <codegen/sm90/attention_loads.cuh>
//
#include <cutlass/arch/reg_reconfig.h>

namespace codegen::sm90 {

// The whole warpgroup calls this. If it Clears, the rows outside [begin, end) become zeros.
template <class Stored, class Wide, bool Clears>
__device__ void widen_block(typename Stored::Element* from, typename Wide::Element* to, int begin, int end) {
  constexpr int kAcross = Wide::kInner / 8, kDown = 128 / kAcross, kPasses = (Wide::kRows + kDown - 1) / kDown;
  // Half a warp reads two rows at once. If those are four apart, the swizzle puts them in different banks.
  const unsigned thread = threadIdx.x % 128, line = thread / kAcross, column = thread % kAcross * 8;
  const int first = line / 8 * 8 + line % 2 * 4 + line / 2 % 4;
  CUTE_UNROLL
  for (int slab = 0; slab < Wide::kWidth; slab += Wide::kInner) {
    const uint2* source = &swizzled<uint2, Stored::kSlabRowBytes>(
        from + slab / Stored::kInner * Stored::kInner * Stored::kRows, first, slab % Stored::kInner + column);
    uint4* target = &swizzled<uint4, Wide::kSlabRowBytes>(to + slab * Wide::kRows, first, 2 * column);
    const auto inside = [&](int pass) {
      return (pass + 1) * kDown <= Wide::kRows || first + pass * kDown < Wide::kRows;
    };
    uint2 bytes[kPasses];
    CUTE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool live = !Clears || (first + pass * kDown >= begin && first + pass * kDown < end);
      bytes[pass] = inside(pass) && live ? source[pass * kDown * Stored::kSlabRowBytes / 8] : uint2{};
    }
    CUTE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (!inside(pass)) continue;
      target[pass * kDown * kAcross] = attention::widen<typename Wide::Element, typename Stored::Element>(bytes[pass]);
    }
  }
  cutlass::arch::fence_view_async_shared();
  __syncwarp();
}

template <class Kernel, class = void>
struct Widening {
  static constexpr bool kWidens = false, kWidensK = false;
  using K = typename Kernel::K;  // as TMA loads them
  using V = typename Kernel::V;
  struct Tiles {};
  struct Rings {};
};

template <class Kernel>
struct Widening<Kernel, cute::void_t<typename Kernel::StoredK>> {
  static constexpr bool kWidens = true, kWidensK = sizeof(typename Kernel::K::Element) > 1;
  using K = typename Kernel::StoredK;
  using V = typename Kernel::StoredV;
  using StoredRing = Ring<Kernel::kStoredStages>;

  struct OfK {
    alignas(1024) typename K::Element stored_k[Kernel::kStoredStages][K::kElements];
  };
  struct Nothing {};
  struct Tiles : cute::conditional_t<kWidensK, OfK, Nothing> {
    alignas(1024) typename V::Element stored_v[Kernel::kStoredStages][V::kElements];
  };
  struct Rings {
    StoredRing k, v;
  };

  // The warpgroup's whole work.
  template <class Mask, class Shared>
  static __device__ void run(const Mask& mask, Shared& shared) {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kWideningRegisters>();
    typename StoredRing::State from;
    typename Ring<Kernel::kStages>::State to;
    const auto pass_on = [&](StoredRing& stored, auto& wide, auto widen) {
      stored.wait(from);
      Barrier& full = wide.acquire(to);
      widen(from.index(), to.index());
      stored.release(from);
      if (cute::elect_one_sync()) full.arrive();
    };
    auto& tiles = shared.tiles;
    shared.pieces.for_each_block(mask, false, [&](const Piece& piece, int key) {
      const int begin = ::max(piece.live_begin(), key) - key, end = piece.live_end() - key;
      if constexpr (kWidensK) {
        pass_on(shared.stored.k, shared.k, [&](int source, int target) {
          widen_block<K, typename Kernel::K, false>(tiles.stored_k[source], tiles.k[target], begin, end);
        });
      }
      pass_on(shared.stored.v, shared.v, [&](int source, int target) {
        widen_block<V, typename Kernel::V, true>(tiles.stored_v[source], tiles.v[target], begin, end);
      });
      ++from, ++to;
    });
  }
};

}  // namespace codegen::sm90
