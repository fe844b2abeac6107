// The portable kernel for attention's backward pass. Every warp both loads and takes 16 rows of the tile. The next
// block arrives while this one is multiplied.
#pragma once

#include <codegen/attention_backward/gradients.cuh>
#include <codegen/sm80/attention_products.cuh>

namespace codegen::sm80 {

template <class Kernel>
class AttentionBackward {
  using Element = typename Kernel::Element;
  using Call = attention::backward::Call<Kernel>;
  using Tile = attention::backward::Tile;
  using Tiles = attention::backward::Tiles<Kernel::kTileRows>;
  using Heads = attention::backward::Heads<const Element>;
  static constexpr int kRows = Kernel::kTileRows, kBlockRows = Kernel::kBlockRows, kOfQ = attention::backward::kOfQ;

  // Q or K, and beside it the output's gradient or V.
  template <int Rows>
  struct Pair {
    Slabs<Rows, Kernel::kWidth> first;
    Slabs<Rows, Kernel::kWidthV> second;
  };

  struct Shared {
    Pair<kRows> own;
    Pair<kBlockRows> stages[2];
    attention::backward::QueryTotals totals[2][kBlockRows];
    Tile tile;
  };

 public:
  static constexpr int kThreads = 2 * kRows, kSharedBytes = sizeof(Shared);

  struct Inputs {
    Heads q, k, v, dout;
  };

  template <class... Operands>
  static __device__ void run(const Inputs& in, const Call& call, const Operands&... operands) {
    extern __shared__ __align__(128) char memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    wait_for_inputs();
    release_next_kernel();
    for (int index = blockIdx.x; index < Tiles::count(call.problem); index += gridDim.x) {
      __syncthreads();
      if (threadIdx.x == 0) shared.tile = Tiles::at(call.problem, index);
      __syncthreads();
      attention::backward::with_role<Kernel>(
          shared.tile.role, [&](auto role) { take<decltype(role)::value>(in, call, shared, operands...); });
    }
  }

 private:
  template <int Role, class... Operands>
  static __device__ void take(const Inputs& in, const Call& call, Shared& shared, const Operands&... operands) {
    using Gradients = attention::backward::Gradients<Kernel, Role>;
    const Tile& tile = shared.tile;
    const attention::WarpRows<1, 16> rows{16 * uniform(threadIdx.x / 32)};
    attention::backward::Walk<kBlockRows, (Kernel::Slopes::kByKey != 0)> walk(call.problem, tile);
    const auto start_next = [&](int stage) {
      const auto block = walk.next(tile, call.mask);
      if (block.head < 0) return block;
      const int head = Role == kOfQ ? block.head / call.problem.group : block.head;
      load<Role != kOfQ>(in, tile.batch, head, tile.other(), block.first, shared.stages[stage]);
      for (int row = threadIdx.x; row < kBlockRows && Role != kOfQ; row += kThreads) {
        shared.totals[stage][row] = call.totals_of(tile, head, block.first + row);
      }
      return block;
    };

    Gradients gradients(call, tile, rows.first / 16);
    auto next = start_next(0);
    if (next.head >= 0) load<Role == kOfQ>(in, tile.batch, tile.head, tile.own(), tile.first, shared.own);
    CUTE_NO_UNROLL
    for (int stage = 0; next.head >= 0; stage ^= 1) {
      const auto block = next;
      cp_async_wait<0>();
      __syncthreads();
      next = start_next(stage ^ 1);
      auto& other = shared.stages[stage];
      typename Gradients::Scores scores{}, slopes{};
      add_scores<Element, Kernel::kHeadDim>(shared.own.first, other.first, rows, scores);
      if constexpr (Gradients::kOfScores) {
        add_scores<Element, Kernel::kHeadDimV>(shared.own.second, other.second, rows, slopes);
      }
      gradients.between(scores, slopes, block, shared.totals[stage], operands...);
      if constexpr (Gradients::kOfScores) {
        add_values<Element, Kernel::kHeadDim>(slopes, other.first.as_b_down(), gradients.first);
      }
      if constexpr (Gradients::kOfValues) {
        add_values<Element, Kernel::kHeadDimV>(scores, other.second.as_b_down(), gradients.second);
      }
    }
    gradients.write();
  }

  // Rows beyond the sequence become zeros.
  template <bool Queries, int Rows>
  static __device__ void load(const Inputs& in, int batch, int head, attention::Span span, int first,
                              Pair<Rows>& pair) {
    const auto fill = [&](auto& slabs, const Heads& x, int columns) {
      const Element* start = x.row(batch, head, span.begin + first);
      slabs.template fill<kThreads>([&](int row, int step) {
        return SourceRow{start + (row + step) * x.row_stride, first + row + step < span.length ? columns : 0};
      });
    };
    fill(pair.first, Queries ? in.q : in.k, Kernel::kHeadDim);
    fill(pair.second, Queries ? in.dout : in.v, Kernel::kHeadDimV);
    cp_async_fence();
  }
};

}  // namespace codegen::sm80
