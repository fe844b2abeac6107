// A grouped product: each group of A's rows has its own B, which is a batch. TMA loads rows that are already in order.
// Others are gathered by the producer's 128 threads, so tokens are never copied into their experts' order.
#pragma once

#include <codegen/grouped.hpp>
#include <codegen/sm90/tiled_mainloop.cuh>

namespace codegen::sm90 {

template <class Product, class ClusterShape>
struct GroupedMainloop : TiledMainloop<Product, ClusterShape> {
  using Tiled = TiledMainloop<Product, ClusterShape>;
  using A = typename Product::A;
  using Element = typename A::Element;
  using Pipeline = typename Product::Pipeline;
  using PipelineState = typename Product::PipelineState;
  static constexpr int kTileM = Product::kTileM, kTileK = Product::kTileK, kRowBytes = kTileK * sizeof(Element);
  static constexpr bool kMayGather = true;
  static_assert(A::kKMajor && A::kInner * sizeof(Element) == 128);

  struct Storage : Product::Storage {
    const char* rows[kTileM];
  };

  struct Arguments : Tiled::Arguments {
    RoutedRows routed;

    __device__ bool gathers() const { return routed.order; }
    __device__ int row_of_a(const TileWork& work, int row) const { return routed.source(row, work.end); }

    __device__ void prefetch() const {
      if (!gathers()) cute::prefetch_tma_descriptor(this->a.map);
      this->prefetch_b();
    }
  };

  // Run by one thread. A box may run on into the next group, whose rows reach no output.
  static __device__ void load(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                              TileWork work) {
    if (in.k == 0) work.k_begin = 1;
    const int rows = (::max(0, ::min(work.end - work.row, kTileM)) + A::kOuter - 1) / A::kOuter * A::kOuter;
    const auto load_a = [&](auto* stage, uint64_t* full, int k) {
      Tiled::template load_tile<A, kTileM, Tiled::kClusterN>(
          stage, full, Tiled::block_n(), Tiled::same_row(), k, 0, work.row + rows,
          [&](int offset) { return typename Tiled::Source{in.a, work.row + offset}; });
    };
    Tiled::fill_stages(in, pipeline, state, storage, work, rows * kRowBytes, true, load_a, false,
                       Turns{work.strangers});
  }

  // Run by the whole warpgroup, with 8 threads to 128 bytes of a row. Each keeps to the same rows, and notes where they
  // are.
  static __device__ void gather(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                                TileWork work) {
    constexpr int kDown = 16;
    if (in.k == 0) work.k_begin = 1;
    const int first = threadIdx.x / 8, byte = threadIdx.x % 8 * 16, rows = ::min(work.end - work.row, kTileM);
    __syncwarp();
    CUTE_NO_UNROLL
    for (int step = 0; step < kTileM; step += 8 * kDown) {
      const int row = step + threadIdx.x % 8 * kDown + first;
      if (row < rows) storage.rows[row] = in.routed[work.row + row];
    }
    __syncwarp();
    const auto copy_slab = [&](Element* slab, int index) {
      const int64_t offset = int64_t(index) * 128 + byte;
      const int left = in.k - index * A::kInner - byte / int(sizeof(Element));
      const int bytes = ::max(0, ::min(left, int(16 / sizeof(Element)))) * sizeof(Element);
      const uint32_t target = cute::cast_smem_ptr_to_uint(&swizzled<Element, 128>(slab, first, byte));
      CUTE_UNROLL
      for (int step = 0; step < kTileM; step += kDown) {
        if (first + step >= rows) continue;
        // CUTLASS's cp.async copies all 16 bytes or none, and a row may end part of the way.
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target + step * 128),
                     "l"(storage.rows[first + step] + offset), "r"(bytes));
      }
    };
    const auto copy_a = [&](auto* stage, uint64_t* full, int k) {
      constexpr int kSlabs = kRowBytes / 128;
      CUTE_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) copy_slab(stage + slab * kTileM * A::kInner, k * kSlabs + slab);
      Tiled::arrive_when_copied(full);  // which says why there is no proxy fence
    };
    Tiled::fill_stages(in, pipeline, state, storage, work, 0, threadIdx.x == 0, copy_a, false, Turns{work.strangers});
  }

 private:
  // Of the blocks that need the same weights, the first and the last also take the turns of the strangers beside them.
  struct Turns {
    Strangers strangers;

    template <class Load>
    __device__ void operator()(Load load) const {
      const int block = Tiled::block_m(), first = strangers.before, end = Tiled::kClusterM - strangers.after;
      const uint16_t mask = ((1 << end) - (1 << first)) << Tiled::first_of_column();
      const int last_turn = block + 1 == end ? Tiled::kClusterM - 1 : block;
      CUTE_NO_UNROLL
      for (int turn = block == first ? 0 : block; turn <= last_turn; ++turn) load({turn, mask});
    }
  };
};

}  // namespace codegen::sm90
