// What both skeletons do between a block's products, and after a tile's last.
//
// A tile's rows are queries or keys, and a block's are the other. The first two products give the scores and the
// gradient of the weights. Those become the weights and the gradient of the scores, which the last two multiply.
#pragma once

#include <codegen/attention/dropout.cuh>
#include <codegen/attention/scores.cuh>
#include <codegen/attention_backward/work.cuh>
#include <codegen/dependency.cuh>
#include <codegen/functions.cuh>

namespace codegen::attention::backward {

template <class Element>
struct Heads {
  Element* data;
  int64_t batch_stride, head_stride, row_stride;

  __device__ Element* row(int batch, int head, int index) const {
    return data + batch * batch_stride + head * head_stride + index * row_stride;
  }
};

// Of a query, as `query_totals.cuh` finds them: the log of its weights' sum, and their mean gradient.
using QueryTotals = float2;

template <class Kernel>
struct Call {
  using Element = typename Kernel::Element;
  static constexpr int kOperands = Kernel::Slopes::kOperands;

  Problem problem;
  float scale;
  Heads<const QueryTotals> totals;
  Heads<Element> dq, dk, dv;  // each may be absent
  typename Kernel::Mask mask;
  typename Kernel::Dropout dropout;
  Heads<float> of_operands[cute::max(kOperands, 1)];  // by query, and for some then by key. Any may be absent.

  // A query beyond the sequence has no weights.
  __device__ QueryTotals totals_of(const Tile& tile, int head, int query) const {
    return query < tile.q.length ? *totals.row(tile.batch, head, tile.q.begin + query) : QueryTotals{fn::infinity(), 0};
  }
};

// A warp's 16 rows of one of the tile's gradients, unless that is absent.
template <class Element, class Sums>
__device__ void write_tile(const Heads<Element>& target, const Tile& tile, int warp, int columns, Sums& sums,
                           float scale) {
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int row = 16 * warp + 8 * r + fragment_row();
    const bool live = row < tile.live;
    store_row(target.row(tile.batch, tile.head, tile.own().begin + tile.first + row), target.data && row < tile.rows,
              columns, sums, r, [&](float x) { return live ? scale * x : 0.0f; });
  }
}

struct PlainSlopes {
  static constexpr int kOperands = 0, kByKey = 0;  // the second has a bit for each operand
};

// One warp's 16 rows of a tile.
template <class Kernel, int Role>
class Gradients {
  using Score = typename Kernel::Score;
  using Slopes = typename Kernel::Slopes;
  using Element = typename Kernel::Element;
  static constexpr bool kByQueries = Role == kOfQ, kPlain = cute::is_same_v<Score, PlainScore>;
  static constexpr int kOperands = kByQueries ? Slopes::kOperands : 0;

 public:
  using Scores = Accumulators<1, Kernel::kBlockRows>;
  static constexpr bool kOfScores = Role != kOfV, kOfValues = Role & kOfV;

  // A role sums the first, from the gradient of the scores; the second, from the weights; or both.
  Accumulators<1, kOfScores ? Kernel::kWidth : 8> first{};
  Accumulators<1, kOfValues ? Kernel::kWidthV : 8> second{};

  __device__ Gradients(const Call<Kernel>& call, const Tile& tile, int warp) : call_(call), tile_(tile), warp_(warp) {
    CUTE_UNROLL
    for (int r = 0; r < 2 * kByQueries; ++r) own_totals_[r] = call.totals_of(tile, tile.head, tile.first + row(r));
  }

  // `totals` are those of the block's rows, if they are queries.
  template <class... Operands>
  __device__ void between(Scores& scores, Scores& slopes, const Block& block, const QueryTotals* totals,
                          const Operands&... operands) {
    if (kPlain && !block.partly) return convert<false>(scores, slopes, block, totals, operands...);
    convert<true>(scores, slopes, block, totals, operands...);
  }

  __device__ void write() {
    if constexpr (kOfScores)
      write_tile(kByQueries ? call_.dq : call_.dk, tile_, warp_, Kernel::kHeadDim, first, call_.scale);
    if constexpr (kOfValues) write_tile(call_.dv, tile_, warp_, Kernel::kHeadDimV, second, call_.dropout.gain);
    CUTE_UNROLL
    for (int i = 0; i < 2 * kOperands; ++i) {
      if (Slopes::kByKey >> i / 2 & 1 || !call_.of_operands[i / 2].data) continue;
      float sum = of_operands_[i / 2][i % 2];
      sum += __shfl_xor_sync(~0u, sum, 1), sum += __shfl_xor_sync(~0u, sum, 2);
      if (row(i % 2) < tile_.rows && fragment_column() == 0) *of_operand(i / 2, i % 2) = sum;
    }
  }

 private:
  __device__ int row(int r) const { return 16 * warp_ + 8 * r + fragment_row(); }

  __device__ float* of_operand(int operand, int r) const {
    return call_.of_operands[operand].row(tile_.batch, tile_.head, tile_.q.begin + tile_.first + row(r));
  }

  template <bool Checks, class... Operands>
  __device__ void convert(Scores& scores, Scores& slopes, const Block& block, const QueryTotals* totals,
                          const Operands&... operands) {
    const int batch = tile_.batch, head = block.head, q_len = tile_.q.length, kv_len = tile_.k.length;
    const int own = tile_.first + row(0), other = block.first + fragment_column(), shift = tile_.shift;
    uint32_t of_head = 0;
    if constexpr (Kernel::Dropout::kDrops) of_head = call_.dropout.of_head(batch, head);
    CUTE_UNROLL
    for (int index = 0; index < Scores::kCount; ++index) {
      const int r = index / 2 % 2, column = index / 4 * 8 + index % 2;
      const int i = kByQueries ? own + 8 * r : other + column, j = kByQueries ? other + column : own + 8 * r;
      const QueryTotals total = kByQueries ? own_totals_[r] : totals[fragment_column() + column];
      // Rows beyond a sequence read the mask and the operands of its last.
      const int query = ::min(i, q_len - 1), key = ::max(::min(j, kv_len - 1), 0), after = j - i - shift;
      bool seen = true, kept = true;
      if constexpr (Checks) {
        seen = i < q_len && j < kv_len && after >= -call_.problem.window.left && after <= call_.problem.window.right;
        seen = seen && (!block.partly || call_.mask.shows(batch, head, query, key));
      }
      if constexpr (Kernel::Dropout::kDrops) kept = call_.dropout.keeps(call_.dropout.of_query(of_head, i), j);

      float &score = scores.values[index], &slope = slopes.values[index], weight;
      const float excess = (kept ? slope * call_.dropout.gain : 0.0f) - total.y;
      if constexpr (kPlain) {
        weight = power2(fmaf(score, call_.scale * kLog2E, -total.x)), slope = weight * excess;
      } else {
        float found[1 + Slopes::kOperands];
        [&](auto... arguments) {
          weight = power2(__fmul_rn(kLog2E, Score::apply(arguments...)) - total.x);
          Slopes::apply(found, weight * excess, arguments...);
        }(score * call_.scale, batch, head, i, j, q_len, kv_len, operands.row(batch, head, query)(key)...);
        seen = seen && weight != 0;  // a score of -inf may have any slope
        slope = found[0];
        CUTE_UNROLL
        for (int x = 0; x < kOperands; ++x) take(x, r, j, seen ? found[1 + x] : 0.0f);
      }
      score = seen && kept ? weight : 0.0f, slope = seen ? slope : 0.0f;
    }
  }

  __device__ void take(int operand, int r, int key, float gradient) {
    if (!(Slopes::kByKey >> operand & 1)) {
      of_operands_[operand][r] += gradient;
    } else if (call_.of_operands[operand].data && row(r) < tile_.rows && key < call_.problem.keys.extent) {
      of_operand(operand, r)[key] = gradient;
    }
  }

  const Call<Kernel>& call_;
  const Tile& tile_;
  int warp_;
  QueryTotals own_totals_[2];
  float of_operands_[cute::max(kOperands, 1)][2]{};
};

// Calls `work` with the role as a constant.
template <class Kernel, class Work>
__device__ void with_role(int role, Work work) {
  if (role == kOfQ) return work(cute::Int<kOfQ>{});
  if constexpr (Kernel::kTogether) {
    work(cute::Int<kOfKV>{});
  } else {
    role == kOfK ? work(cute::Int<kOfK>{}) : work(cute::Int<kOfV>{});
  }
}

}  // namespace codegen::attention::backward
