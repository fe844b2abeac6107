// Which blocks of keys a piece takes, and what a mask hides in them.
//
// A piece goes through places, from `piece.key` on, kStep at a time. Without a mask a place is a key. With one, it is
// a position in the tile's list of the blocks that the mask does not hide altogether, which `list_blocks.cuh` makes.
#pragma once

#include <codegen/attention/rows.cuh>
#include <codegen/attention/scheduler.hpp>
#include <codegen/attention/softmax.cuh>
#include <codegen/mask_bits.cuh>

namespace codegen::attention {

// A kernel takes Keys at a time, of the scheduler's BlockKeys.
template <int Keys, int BlockKeys = Keys>
struct NoMask {
  static constexpr bool kListed = false;
  static constexpr int kStep = Keys;

  __device__ int key_at(int place) const { return place; }

  template <class... Unused>
  __device__ void hide(Unused&&...) const {}
};

template <int Keys, int BlockKeys = Keys>
struct Mask {
  static constexpr bool kListed = true;
  static constexpr int kStep = 1, kParts = BlockKeys / Keys;
  static_assert(Keys % 32 == 0);

  MaskBits bits;
  BlockLists lists;

  // Turns a piece's keys into places.
  __device__ void select(Piece& piece, int tile_queries) const {
    const int tile = lists.start(piece.batch, piece.head, quotient(piece.query, tile_queries));
    const int* ranks = lists.data + tile + piece.key / BlockKeys;
    const int first = ranks[0];
    piece.key = (tile + lists.blocks + 1 + first) * kParts;
    piece.blocks = ranks[piece.blocks] - first;
  }

  __device__ int key_at(int place) const {
    return (entry(place) & ~BlockLists::kPartly) + unsigned(place) % kParts * Keys;
  }

  template <class Scores, class Rows>
  __device__ void hide(Scores& scores, int place, const Piece& piece, const Packing& packing, Rows rows) const {
    if (!(entry(place) & BlockLists::kPartly)) return;
    const int first = key_at(place) / 32;
    CUTE_UNROLL
    for (int r = 0; r < Scores::kRows; ++r) {
      const int query = piece.query + ::min(packing(rows.of_thread(r)).query, piece.queries - 1);
      const unsigned* row = bits.row(piece.batch, piece.head, quotient(query, bits.queries));
      unsigned words[Keys / 32];
      CUTE_UNROLL
      for (int i = 0; i < Keys / 32; ++i) words[i] = bits.word(row, first + i) >> fragment_column();
      scores.change_row(
          r, [&](float score, int column) { return words[column / 32] >> column % 32 & 1 ? score : minus_infinity(); });
    }
  }

 private:
  __device__ int entry(unsigned place) const { return uniform(lists.data[place / kParts]); }
};

}  // namespace codegen::attention
