// The mainloop for plain matrices: TMA loads tiles of A and B, and a Product multiplies them.
//
// A CUTLASS collective's own load side needs Params that only host C++ can fill, so the loads are ours. They write
// the collective's shared-memory layout, which for each stage is a row of slabs, each one swizzle atom wide.
#pragma once

#include <codegen/sm90/operand.cuh>
#include <codegen/tiles.cuh>
//
#include <cutlass/pipeline/sm90_pipeline.hpp>

namespace codegen::sm90 {

template <class Product, class ClusterShape>
struct TiledMainloop : Product {
  using A = typename Product::A;
  using B = typename Product::B;
  using Pipeline = typename Product::Pipeline;
  using PipelineState = typename Product::PipelineState;
  using Storage = typename Product::Storage;
  static constexpr int kTileM = Product::kTileM, kTileN = Product::kTileN, kTileK = Product::kTileK;
  static constexpr int kSums = Product::kSums, kRun = Product::kRun;
  static constexpr int kClusterM = cute::get<0>(ClusterShape{}), kClusterN = cute::get<1>(ClusterShape{});
  static constexpr int kStages = Pipeline::Stages, kClusterK = cute::get<2>(ClusterShape{});
  static constexpr bool kMayGather = false;  // with every thread of the producer's warpgroup

  struct Arguments {
    TiledMatrix a;
    typename B::Matrix b, b_up;
    int m, n, k;

    __device__ int row_of_a(const TileWork&, int row) const { return ::min(row, m - 1); }

    __device__ void prefetch() const {
      a.prefetch<A>(m);
      prefetch_b();
    }

    __device__ void prefetch_b() const {
      b.template prefetch<B>(n);
      if constexpr (kSums > 1) b_up.template prefetch<B>(n);
    }
  };

  // Run by one thread.
  static __device__ void load(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                              const TileWork& work) {
    load_tiles(in, pipeline, state, storage, work, state.count() >= kStages && holds_b(in, work));
  }

  // A cluster's blocks along K take the tiles of K in turn. Those past the end of K are zeros.
  static __device__ int block_k() { return blockIdx.x / (kClusterM * kClusterN) % kClusterK; }

 protected:
  static __device__ void load_tiles(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                                    TileWork work, bool has_b) {
    // The collective cannot take an empty K range, so K = 0 multiplies one tile of out-of-bounds zeros.
    if (in.k == 0) work.k_begin = 2;
    const int bytes = A::template loaded_bytes<kTileM, kTileK>(in.m - work.row);
    const auto load_a = [&](auto* stage, uint64_t* full, int k) {
      load_tile<A, kTileM, kClusterN>(stage, full, block_n(), same_row(), k, work.batch, in.m,
                                      [&](int offset) { return Source{in.a, work.row + offset}; });
    };
    fill_stages(in, pipeline, state, storage, work, bytes, true, load_a, has_b);
  }

  static __device__ int block_m() { return blockIdx.x % kClusterM; }
  static __device__ int block_n() { return blockIdx.x / kClusterM % kClusterN; }

  // The blocks of the cluster that need the same A, and the same B.
  static __device__ uint16_t same_row() {
    uint16_t mask = 0;
    CUTE_UNROLL
    for (int n = 0; n < kClusterN; ++n) mask |= 1 << (block_m() + n * kClusterM);
    return mask << block_k() * kClusterM * kClusterN;
  }
  static __device__ int first_of_column() { return (block_k() * kClusterN + block_n()) * kClusterM; }
  static __device__ uint16_t same_column() { return ((1 << kClusterM) - 1) << first_of_column(); }

  // The blocks that need the same B load its parts in turn, each for all the blocks in the mask.
  struct Turn {
    int number = block_m();
    uint16_t mask = same_column();
  };
  struct OwnTurn {
    template <class Load>
    __device__ void operator()(Load load) const {
      load(Turn{});
    }
  };

  // For a thread that has gathered its part of a stage with cp.async, which wgmma then reads with no proxy fence in
  // between. That fence waits for a thread's own stores to reach shared memory. This arrival is only made once the
  // copies are there, and the tensor cores read shared memory through no cache, so nothing is left to wait for. This
  // rests on how Hopper works, and not on PTX's memory model; FlashAttention-3's paged loads rest on it too. Anything
  // that is written to a stage with ordinary stores does need the fence.
  static __device__ void arrive_when_copied(uint64_t* full) { cutlass::arch::cpasync_barrier_arrive_noinc(full); }

  // Whether each stage already has its part of B, once all have been filled. That is so for a tall product with a short
  // K, where every tile has the same B. All the SMs would otherwise queue for those few lines of L2.
  static __device__ bool holds_b(const Arguments& in, const TileWork& work) {
    if constexpr (cute::is_same_v<typename B::Matrix, TiledMatrix>) {
      const bool whole = work.k_count <= kStages && work.k_count * kTileK * kClusterK >= in.k;
      return whole && kStages % work.k_count == 0 && in.n <= kTileN / kSums * kClusterN && !in.b.batched;
    }
    return false;
  }

  static __device__ auto* stage_of_b(Storage& storage, const PipelineState& state) {
    return storage.smem_B.data() + state.index() * kTileN * kTileK;
  }

  // Every caller runs `load_a` for each stage. The one that `leads` announces TMA's bytes, and takes its `turns` at B
  // unless the stage `has_b` by other means.
  template <class LoadA, class Turns = OwnTurn>
  static __device__ void fill_stages(const Arguments& in, Pipeline& pipeline, PipelineState& state, Storage& storage,
                                     TileWork work, int a_bytes, bool leads, LoadA load_a, bool has_b = false,
                                     Turns turns = {}) {
    const int b_bytes = kSums * B::template loaded_bytes<kTileN / kSums, kTileK>(in.n - work.column);
    const int bytes = a_bytes + (has_b ? 0 : b_bytes);
    work.batch = in.b.matrix(work.batch);
    const uint64_t hint = cache_hint(in.m <= kTileM * kClusterM);
    CUTE_NO_UNROLL
    for (int iteration = work.k_begin; iteration < work.k_begin + work.k_count; ++iteration, ++state) {
      const int k = iteration * kClusterK + block_k();
      pipeline.producer_acquire(state);
      auto* full = pipeline.producer_get_barrier(state);
      if (leads) Pipeline::FullBarrier::arrive_and_expect_tx(full, bytes);
      load_a(storage.smem_A.data() + state.index() * kTileM * kTileK, full, k);
      if (leads && !has_b)
        turns([&](Turn turn) { load_b(in.b, in.b_up, in.n, storage, state.index(), full, work, k, hint, turn); });
    }
  }

  static __device__ void load_b(const TiledMatrix& b, const TiledMatrix& b_up, int n, Storage& storage, int stage,
                                uint64_t* full, const TileWork& work, int k, uint64_t hint, Turn turn = {}) {
    load_tile<B, kTileN, kClusterM>(
        storage.smem_B.data() + stage * kTileN * kTileK, full, turn.number, turn.mask, k, work.batch, n,
        [&](int offset) {
          const int run = offset / kRun;
          return Source{run % kSums ? b_up : b, work.column + run / kSums * kRun + offset % kRun};
        },
        hint);
  }

  // For a B that loads a stage by itself. The blocks that share it take whole stages in turn.
  template <class Matrix>
  static __device__ void load_b(const Matrix& b, const Matrix& b_up, int n, Storage& storage, int stage, uint64_t* full,
                                const TileWork& work, int k, uint64_t hint, Turn turn) {
    if (work.column >= n || unsigned(k) % kClusterM != turn.number) return;
    CUTE_UNROLL
    for (int sum = 0; sum < kSums; ++sum) {
      B::template load<(kClusterM > 1)>(sum ? b_up : b, work.batch, work.column, n - work.column, k,
                                        storage.smem_B[stage][sum], full, turn.mask, hint);
    }
  }

  struct Source {
    TiledMatrix matrix;
    int position;  // along M or N
    int lead = 0;  // the zeros before the start of K, in a matrix that is not K-major
  };

  // The Sharers blocks that need the same tile take its boxes in turn, and each multicasts what it loads.
  template <class Operand, int Extent, int Sharers, class Locate>
  static __device__ void load_tile(typename Operand::Element* stage, uint64_t* full, int sharer, uint16_t mask, int k,
                                   int batch, int extent, Locate locate, uint64_t hint = cache_hint(false)) {
    constexpr int kBoxElements = Operand::kInner * Operand::kOuter, kBoxes = Extent * kTileK / kBoxElements;
    constexpr int kSlabBoxes = (Operand::kKMajor ? Extent : kTileK) / Operand::kOuter;
    const int first = kBoxes % Sharers == 0 ? sharer : unsigned(sharer + k) % Sharers;
    constexpr int kUnroll = kBoxes <= 2 * Sharers ? 2 : 1;  // the producer has few registers for coordinates
#pragma unroll kUnroll
    for (int turn = 0; turn < kBoxes; turn += Sharers) {
      const unsigned box = turn + first;
      if (kBoxes % Sharers != 0 && box >= kBoxes) break;
      const int inner = box / kSlabBoxes * Operand::kInner, outer = box % kSlabBoxes * Operand::kOuter;
      const Source source = locate(Operand::kKMajor ? outer : inner);
      if (source.position >= extent) continue;
      const bool cut = Operand::kKMajor && source.position + Operand::kOuter > extent;
      const TensorMap* map = cut ? source.matrix.edge : source.matrix.map;
      const int z = batch * source.matrix.batched;
      const int x = Operand::kKMajor ? k * kTileK + inner : source.position;
      const int y = Operand::kKMajor ? source.position : k * kTileK + outer - source.lead;
      if constexpr (Sharers > 1) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, full, mask, hint, stage + box * kBoxElements, x, y, z);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(map, full, hint, stage + box * kBoxElements, x, y, z);
      }
    }
  }
};

}  // namespace codegen::sm90
