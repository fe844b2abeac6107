// Multiplies by a quantized B whose codes go from global memory straight to registers.
//
// The codes fix the order along K, so a warp puts its few rows of A in that order through a buffer of its own.
#pragma once

#include <codegen/sm80/quantized_product.cuh>
#include <codegen/unstaged/loads.cuh>
#include <codegen/unstaged/warps.cuh>

namespace codegen::unstaged {

template <class TileShape, class WarpLayout, class B, int Matrices>
struct QuantizedProduct : Warps<TileShape, WarpLayout, Matrices> {
  using Base = typename QuantizedProduct::Warps;
  using Sums = typename Base::Sums;
  static constexpr int kTileK = Base::kTileK, kWarpsK = Base::kWarpsK, kMmaM = Base::kMmaM, kMmaN = Base::kMmaN;
  using Buffer = sm80::Slabs<Base::kRows, kTileK>;
  static constexpr int kSharedBytes = Base::kWarps * sizeof(Buffer);
  static_assert(kTileK == B::kDepth);

  struct Arguments {
    sm80::TiledMatrix a;
    sm80::QuantizedMatrix b, b_up;
    int m, n, k;
  };

  __device__ QuantizedProduct(const Arguments& in, const TileWork& work, int warp)
      : in_(in),
        work_(work),
        warp_(warp),
        matrix_(in.b.matrix(work.batch)),
        column_(work.column + Base::strip_column(warp)),
        policy_(cache_policy(in.m <= Base::kTileM)) {}

  __device__ void multiply(char* memory, Sums& sums) const {
    Buffer& buffer = reinterpret_cast<Buffer*>(memory)[warp_];
    const Cursor own = cursor(buffer);
    CUTE_NO_UNROLL
    for (int step = Base::first_step(warp_); step < work_.k_count; step += kWarpsK) {
      // B has further to come, so it goes first. After the copies, ptxas may also move a load of it below their wait.
      Column columns[kMmaN];
      CUTE_UNROLL
      for (int n = 0; n < kMmaN; ++n) columns[n] = load(own, n / kRun, step, n % kRun * 8);
      __syncwarp();
      copy_a(own, step);
      sm80::cp_async_wait<0>();
      __syncwarp();
      multiply_add(buffer, columns, sums);
    }
    __syncthreads();  // the sums take the buffers' place
  }

 private:
  static constexpr int kRun = Base::kRun;

  // A lane's share of a column's step. Three lanes of its quad each have one plane of the factors.
  struct Column {
    uint4 codes[B::kSlabs];
    uint32_t factors[B::kGroups];
  };

  __device__ const sm80::QuantizedMatrix& half(int index) const { return index ? in_.b_up : in_.b; }

  // A lane's addresses, which the compiler would otherwise work out afresh for every load.
  struct Cursor {
    const char *a, *codes[Matrices], *factors[Matrices];
    uint32_t buffer;
    int rows, columns;  // from its own first to the end
    bool has_plane;
  };

  __device__ Cursor cursor(Buffer& buffer) const {
    const int first = lane_index() / 16, k = lane_index() % 16 * 8, row = work_.row + Base::strip_row(warp_) + first;
    Cursor own;
    own.a = static_cast<const char*>(in_.a.data) + work_.batch * in_.a.batch_stride + row * in_.a.stride + 2 * k;
    own.buffer = cute::cast_smem_ptr_to_uint(buffer.at(first, k));
    own.rows = in_.m - row, own.columns = in_.n - column_ - fragment_row();
    const int plane = lane_index() % 4 - in_.b.first_plane;
    own.has_plane = unsigned(plane) < in_.b.planes;
    asm volatile("" : "+l"(own.a), "+r"(own.buffer));
    CUTE_UNROLL
    for (int i = 0; i < Matrices; ++i) {
      const sm80::QuantizedMatrix& b = half(i);
      own.codes[i] = b.at(matrix_, 0, column_) + 16 * lane_index();
      own.factors[i] = static_cast<const char*>(b.factors) + matrix_ * b.matrix_stride + plane * b.plane_stride +
                       2 * int64_t(column_ + fragment_row());
      asm volatile("" : "+l"(own.codes[i]), "+l"(own.factors[i]));
    }
    return own;
  }

  // Rows beyond M are left as they are.
  __device__ void copy_a(const Cursor& own, int step) const {
    const int bytes = 2 * ::max(0, ::min(in_.k - step * kTileK - lane_index() % 16 * 8, 8));
    const char* source = own.a + int64_t(step) * 2 * kTileK;
    CUTE_UNROLL
    for (int row = 0; row < Base::kRows; row += 2, source += 2 * in_.a.stride) {
      const uint32_t target = (own.buffer ^ row % 8 * 16) + row * 128;  // as Slabs swizzles it
      asm volatile(
          "{ .reg .pred p; setp.lt.s32 p, %3, %4; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(target),
          "l"(source), "r"(bytes), "r"(row), "r"(own.rows));
    }
    sm80::cp_async_fence();
  }

  __device__ Column load(const Cursor& own, int matrix, int step, int offset) const {
    Column column;
    CUTE_UNROLL
    for (int slab = 0; slab < B::kSlabs; ++slab) {
      const char* source = own.codes[matrix] + int64_t(step * B::kSlabs + slab) * in_.b.columns * 64;
      column.codes[slab] = load_vector(source + 64 * offset, offset < own.columns, policy_);
    }
    CUTE_UNROLL
    for (int i = 0; i < B::kGroups; ++i) {
      const int group = B::first_group(in_.b, step) + i;
      const bool exists = own.has_plane && group < in_.b.groups && offset < own.columns;
      column.factors[i] = load_element(own.factors[matrix] + group * half(matrix).group_stride + 2 * offset, exists);
    }
    return column;
  }

  static __device__ void multiply_add(Buffer& buffer, const Column (&columns)[kMmaN], Sums& sums) {
    const auto read_a = buffer.as_a(0);
    typename B::Factors factors[kMmaN];
    CUTE_UNROLL
    for (int part = 0; part < 4; ++part) {
      sm80::Block a[2][kMmaM];
      CUTE_UNROLL
      for (int i = 0; i < 2 * kMmaM; ++i) read_a(i % kMmaM * 16, 32 * part + i / kMmaM * 16, a[i / kMmaM][i % kMmaM]);
      CUTE_UNROLL
      for (int n = 0; n < kMmaN; ++n) {
        if (part * B::kGroups % 4 == 0) {
          const uint32_t own = columns[n].factors[part * B::kGroups / 4];
          factors[n] = B::Factors::of([&](int plane) { return __shfl_sync(~0u, own, plane, 4); });
        }
        uint32_t pairs[4];
        factors[n].apply(columns[n].codes[part * B::kWords / 4], part, pairs);
        CUTE_UNROLL
        for (int i = 0; i < 2 * kMmaM; ++i) {
          sm80::multiply_add<typename B::Element>(sums[i % kMmaM][n].values, a[i / kMmaM][i % kMmaM],
                                                  pairs + i / kMmaM * 2);
        }
      }
    }
  }

  const Arguments& in_;
  TileWork work_;
  int warp_, matrix_, column_;
  uint64_t policy_;
};

}  // namespace codegen::unstaged
