// Dropout of attention's weights. Whether one is kept is a hash of the seed and its place, so the backward pass, which
// meets the weights in another order, finds the same.
#pragma once

#include <codegen/attention/rows.cuh>
#include <codegen/attention/scheduler.hpp>

namespace codegen::attention {

struct NoDropout {
  static constexpr bool kDrops = false;
  static constexpr float gain = 1.0f;

  template <class... Unused>
  __device__ void apply(Unused&&...) const {}
};

struct Dropout {
  static constexpr bool kDrops = true;
  static constexpr int kSeedBits = 24;  // of each half, which a float holds exactly

  const int64_t* seed;  // or else the next two
  float low, high;
  int threshold;  // the chance of a drop, out of 2^kSeedBits
  float gain;

  __device__ uint32_t of_head(int batch, int head) const {
    const int64_t bits = seed ? *seed : int64_t(low) | int64_t(high) << kSeedBits, half = (1 << kSeedBits) - 1;
    const uint32_t first = bits & half, second = ((bits >> kSeedBits) + (bits >> 2 * kSeedBits)) & half;
    return with(with(with(mixed(first), second), batch), head);
  }

  static __device__ uint32_t of_query(uint32_t head, int query) { return with(head, query); }
  __device__ bool keeps(uint32_t query, int key) const {
    return int(with(query, key) >> (32 - kSeedBits)) >= threshold;
  }

  // To the weights of a block, after they have been summed. The result is multiplied by `gain` instead of each.
  template <class Weights, class Rows>
  __device__ void apply(Weights& weights, int key, const Piece& piece, const Packing& packing, Rows rows) const {
    CUTE_UNROLL
    for (int r = 0; r < Weights::kRows; ++r) {
      const Row row = packing(rows.of_thread(r));
      const uint32_t query = of_query(of_head(piece.batch, piece.head + row.head), piece.query + row.query);
      weights.change_row(r,
                         [&](float x, int column) { return keeps(query, key + fragment_column() + column) ? x : 0; });
    }
  }

 private:
  // MurmurHash3's finalizer, in which each bit of the input flips each of the output half of the time.
  static __device__ uint32_t mixed(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  }

  static __device__ uint32_t with(uint32_t hash, uint32_t index) { return mixed(hash + (index + 1) * 0x9E3779B9); }
};

}  // namespace codegen::attention
