// What happens to q·k before the softmax: the scale, the config's `score` expression, and then the mask.
#pragma once

#include <codegen/attention/rows.cuh>
#include <codegen/attention/scheduler.hpp>
#include <codegen/attention/softmax.cuh>

namespace codegen::attention {

// A score's operands. Each gives, for one row, a function of the key.
struct Constant {
  float value;

  __device__ Constant row(int, int, int) const { return *this; }
  __device__ float operator()(int) const { return value; }
};

// x[h], x[b, i] and the like. An axis that the expression does not name has stride 0.
template <class Element>
struct PerQuery {
  const Element* data;
  int64_t batch_stride, head_stride, query_stride;

  __device__ const Element* address(int b, int h, int i) const {
    return data + b * batch_stride + h * head_stride + i * query_stride;
  }
  __device__ Constant row(int b, int h, int i) const { return {float(*address(b, h, i))}; }
};

// x[i, j], x[b, j] and the like.
template <class Element>
struct PerKey {
  PerQuery<Element> rows;
  int key_bytes;  // the stride, which then takes one instruction to apply

  struct Reader {
    const char* data;
    int bytes;
    __device__ float operator()(int j) const {
      return float(*reinterpret_cast<const Element*>(data + int64_t(j) * bytes));
    }
  };
  __device__ Reader row(int b, int h, int i) const {
    return {reinterpret_cast<const char*>(rows.address(b, h, i)), key_bytes};
  }
};

// Stands for an expression where the config has none.
struct PlainScore {};

// Made for each piece. It keeps little in registers, and reads the rest from `piece` at the few blocks that need it.
template <class Score, int BlockKeys, class Rows>
class Scorer {
  static constexpr bool kPlain = cute::is_same_v<Score, PlainScore>;
  static constexpr int kRun = 8;  // the scores of a row that a thread evaluates together

 public:
  __device__ Scorer(const Piece& piece, const Packing& packing, Rows rows, float scale)
      : piece_(piece), packing_(packing), rows_(rows), scale_(scale) {
    first_clear_ = uniform(piece.low + piece.queries - 1);
    last_clear_ = uniform(::min(piece.high, piece.k.length) - BlockKeys);
  }

  // What the softmax must still multiply by. Folding the scale into its exponent saves an instruction a score.
  __device__ float exponent_scale() const { return folds_scale() ? scale_ * kLog2E : 1.0f; }

  template <class Scores, class... Operands>
  __device__ void apply(Scores& scores, int key, const Operands&... operands) const {
    if (__builtin_expect(folds_scale() & (key >= first_clear_) & (key <= last_clear_), kPlain)) return;
    if (!folds_scale()) {
      CUTE_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) evaluate(scores, r, key, operands...);
    }
    if (key > last_clear_) hide<true>(scores, key + fragment_column(), key - last_clear_);
    if (key < first_clear_) hide<false>(scores, key + fragment_column());
  }

 private:
  // Only a positive scale keeps the greatest score the greatest, and a hidden one -inf.
  __device__ bool folds_scale() const { return kPlain && scale_ > 0.0f; }

  // Rows and keys beyond the sequence read the operands of its last.
  template <class Scores, class... Operands>
  __device__ void evaluate(Scores& scores, int r, int key, const Operands&... operands) const {
    if constexpr (kPlain) {
      scores.change_row(r, [&](float score, int) { return score * (scale_ * kLog2E); });
    } else {
      const Row row = packing_(rows_.of_thread(r));
      const int b = piece_.batch, h = piece_.head + row.head, i = piece_.query + ::min(row.query, piece_.queries - 1);
      express(scores, r, b, h, i, key, operands.row(b, h, i)...);
    }
  }

  template <class Scores, class... Readers>
  __device__ void express(Scores& scores, int r, float b, float h, float i, int key, const Readers&... readers) const {
    const int q_len = piece_.q.length, kv_len = uniform(piece_.k.length), first = key + fragment_column();
    CUTE_UNROLL
    for (int run = 0; run < Scores::kPerRow; run += kRun) {
      // The mask hides these anyway. The branch also keeps ptxas from starting every run at once, and spilling.
      if (key + Scores::column(run) >= kv_len) continue;
      CUTE_UNROLL
      for (int c = run; c < cute::min(run + kRun, Scores::kPerRow); ++c) {
        const int j = ::min(first + Scores::column(c), kv_len - 1);
        const float position = float(first) + Scores::column(c);
        const float s = Score::apply(scores(r, c) * scale_, b, h, i, position, q_len, kv_len, readers(j)...);
        scores(r, c) = __fmul_rn(kLog2E, s);  // rounded here, as the peak is, and not fused into its subtraction
      }
    }
  }

  // Works inwards from that end of the block, as far as the `unclear` keys that some row may not see.
  template <bool Later, class Scores>
  __device__ void hide(Scores& scores, int key, int unclear = BlockKeys) const {
    int edges[Scores::kRows];
    CUTE_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const int query = packing_(rows_.of_thread(r)).query;
      edges[r] = (Later ? ::min(piece_.high + query, piece_.k.length) : piece_.low + query) - key;
    }
    CUTE_UNROLL
    for (int done = 0; done < Scores::kPerRow; ++done) {
      if (done > 0 && done % kRun == 0 && Scores::column(done) >= unclear) return;
      const int c = Later ? Scores::kPerRow - 1 - done : done;
      CUTE_UNROLL
      for (int r = 0; r < Scores::kRows; ++r) {
        if ((Scores::column(c) >= edges[r]) == Later) scores(r, c) = minus_infinity();
      }
    }
  }

  const Piece& piece_;
  const Packing& packing_;
  Rows rows_;
  float scale_;
  int first_clear_, last_clear_;  // every row sees the whole of a block that starts between these keys
};

}  // namespace codegen::attention
