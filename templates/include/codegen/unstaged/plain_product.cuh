// Multiplies 16-bit matrices that go from global memory straight to registers.
//
// A lane loads 8 adjacent elements of a row, which are not the ones that mma.sync expects of it. But a sum may be taken
// in any order, and A and B are shuffled alike. So 32 along K are one load for each 8 rows, and two instructions.
#pragma once

#include <codegen/sm80/slabs.cuh>
#include <codegen/tiles.cuh>
#include <codegen/unstaged/loads.cuh>
#include <codegen/unstaged/warps.cuh>

namespace codegen::unstaged {

// Its strides are in bytes, and may be any.
struct Matrix {
  const void* data;
  int64_t stride, batch_stride, k_stride;
  int vector_k;  // how much of K can be loaded 16 bytes at a time
};

template <class TileShape, class WarpLayout, class Element, int Matrices>
struct PlainProduct : Warps<TileShape, WarpLayout, Matrices> {
  using Base = typename PlainProduct::Warps;
  using Sums = typename Base::Sums;
  static constexpr int kTileK = Base::kTileK, kWarpsK = Base::kWarpsK, kMmaM = Base::kMmaM, kMmaN = Base::kMmaN;
  static constexpr int kSharedBytes = 0;

  struct Arguments {
    Matrix a, b, b_up;
    int m, n, k;
  };

  __device__ PlainProduct(const Arguments& in, const TileWork& work, int warp)
      : in_(in),
        a_(in.a, work.batch, work.row + Base::strip_row(warp), in.m),
        b_{{in.b, work.batch, work.column + Base::strip_column(warp), in.n},
           {in.b_up, work.batch, work.column + Base::strip_column(warp), in.n}},
        step_(Base::first_step(warp)) {}

  __device__ void multiply(char*, Sums& sums) const {
    const int whole = ::min(in_.a.vector_k, Matrices > 1 ? ::min(in_.b.vector_k, in_.b_up.vector_k) : in_.b.vector_k);
    const uint64_t usual = cache_policy(false), for_b = cache_policy(in_.m <= Base::kTileM);
    CUTE_NO_UNROLL
    for (int k = step_ * kTileK; k < whole; k += kWarpsK * kTileK) {
      Chunk chunks[kTileK / 32];
      CUTE_UNROLL
      for (int i = 0; i < kTileK / 32; ++i) {
        const int own = k + lane_k();
        chunks[i] = load([&](const Rows& rows, int eighth, bool is_b) {
          const bool wanted = rows.holds(eighth) && own < whole - 32 * i;
          return load_vector(rows.row(eighth) + 2 * int64_t(own) + 64 * i, wanted, is_b ? for_b : usual);
        });
      }
      CUTE_UNROLL
      for (const Chunk& chunk : chunks) multiply_add(chunk, sums);
    }
    // The warps take the rest of K in the other order, so that it seldom falls to one that has had work.
    CUTE_NO_UNROLL
    for (int k = whole + (kWarpsK - 1 - step_) * 32; k < in_.k; k += kWarpsK * 32) {
      multiply_add(load([&](const Rows& rows, int eighth, bool) { return rows.elements(eighth, k, in_.k); }), sums);
    }
  }

 private:
  static __device__ int lane_k() { return lane_index() % 4 * 8; }

  // A lane has one row in each eight of its warp's.
  struct Rows {
    const Matrix& matrix;
    const char* first;
    int left;  // from that one to the end of the matrix

    __device__ Rows(const Matrix& matrix, int batch, int row, int rows)
        : matrix(matrix),
          first(static_cast<const char*>(matrix.data) + batch * matrix.batch_stride +
                (row + fragment_row()) * matrix.stride),
          left(rows - row - fragment_row()) {}

    __device__ bool holds(int eighth) const { return 8 * eighth < left; }
    __device__ const char* row(int eighth) const { return first + 8 * eighth * matrix.stride; }

    // Here a quad's lanes take adjacent elements.
    __device__ uint4 elements(int eighth, int k, int end) const {
      const int own = k + lane_index() % 4;
      const char* source = row(eighth) + own * matrix.k_stride;
      uint32_t x[8];
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i, source += 4 * matrix.k_stride) {
        x[i] = load_element(source, holds(eighth) && own < end - 4 * i);
      }
      return {x[0] | x[1] << 16, x[2] | x[3] << 16, x[4] | x[5] << 16, x[6] | x[7] << 16};
    }
  };

  // A lane's share of 32 along K.
  struct Chunk {
    uint4 a[2 * kMmaM], b[kMmaN];
  };

  template <class Load>
  __device__ Chunk load(const Load& one) const {
    Chunk chunk;
    CUTE_UNROLL
    for (int i = 0; i < kMmaN; ++i) chunk.b[i] = one(b_[i / Base::kRun], i % Base::kRun, true);
    CUTE_UNROLL
    for (int i = 0; i < 2 * kMmaM; ++i) chunk.a[i] = one(a_, i, false);
    return chunk;
  }

  static __device__ void multiply_add(const Chunk& chunk, Sums& sums) {
    CUTE_UNROLL
    for (int i = 0; i < 2 * kMmaM * kMmaN; ++i) {
      const int word = i / (kMmaM * kMmaN) * 2, m = i / kMmaN % kMmaM, n = i % kMmaN;
      const uint32_t *upper = &chunk.a[2 * m].x + word, *lower = &chunk.a[2 * m + 1].x + word;
      const sm80::Block a{upper[0], lower[0], upper[1], lower[1]};
      sm80::multiply_add<Element>(sums[m][n].values, a, &chunk.b[n].x + word);
    }
  }

  const Arguments& in_;
  Rows a_, b_[2];
  int step_;
};

}  // namespace codegen::unstaged
