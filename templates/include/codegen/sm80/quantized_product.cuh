// Multiplies by a quantized B, which is converted in registers and never expanded in memory. Its codes are already in
// the order that mma.sync wants.
#pragma once

#include <codegen/codes.cuh>
#include <codegen/sm80/operand.cuh>
#include <codegen/sm80/slabs.cuh>
#include <codegen/sm80/warps.cuh>
//
#include <cutlass/transform/pitch_linear_thread_map.h>

namespace codegen::sm80 {

struct QuantizedMatrix : PackedCodes {
  const void* factors;
  int64_t plane_stride, group_stride, matrix_stride;  // in bytes
  int planes, groups;
};

template <class Element, int Bits, int Group, int Run>
struct QuantizedOperand : Codes<Element, Bits, Group, Run> {
  using Base = Codes<Element, Bits, Group, Run>;
  using Matrix = QuantizedMatrix;

  // Stage `k` of one matrix from this column on, of which `inside` are in bounds. Absent factors become zeros.
  template <int Threads>
  static __device__ void load(const Matrix& b, int matrix, int column, int inside, int k, typename Base::Stage& stage) {
    CUTE_UNROLL
    for (int slab = 0; slab < Base::kSlabs; ++slab) {
      const char* source = b.at(matrix, k * Base::kSlabs + slab, column);
      for_each<4 * Run, Threads>([&](int i) { copy_if(stage.codes[slab][0] + i, source + 16 * i, i / 4 < inside); });
    }
    for_each<Base::kGroups * 3 * Run / 8, Threads>([&](unsigned i) {
      const int x = i % (Run / 8) * 8, row = i / (Run / 8);
      const int plane = row % 3 - b.first_plane, group = Base::first_group(b, k) + row / 3;
      const int64_t offset = matrix * b.matrix_stride + group * b.group_stride + plane * b.plane_stride;
      copy_rest(stage.factors[0][0] + 8 * i, static_cast<const char*>(b.factors) + offset + 2 * int64_t(column + x),
                unsigned(plane) < b.planes && group < b.groups ? 2 * ::min(inside - x, 8) : 0);
    });
  }

 private:
  template <int Count, int Threads, class Work>
  static __device__ void for_each(Work work) {
    CUTE_UNROLL
    for (int first = 0; first < Count; first += Threads) {
      if (first + Threads <= Count || first + threadIdx.x < Count) work(first + threadIdx.x);
    }
  }
};

template <class TileShape, class WarpLayout, class A_, class B_, int Stages, int Matrices>
struct QuantizedProduct : Warps<TileShape, WarpLayout, Matrices> {
  using A = A_;
  using B = B_;
  using Base = typename QuantizedProduct::Warps;
  using ThreadMapA =
      cutlass::transform::PitchLinearStripminedThreadMap<cutlass::PitchLinearShape<Base::kTileK, Base::kTileM>,
                                                         Base::kThreads, 8>;
  static constexpr bool kIntegerSums = false;
  static_assert(Base::kTileK == B::kDepth && Base::kTileN == Base::kSums * B::kRun);

  struct Stage {
    Slabs<Base::kTileM, Base::kTileK> a;
    typename B::Stage b[Base::kSums];
  };
  using Storage = Stage[Stages];

  // The whole block calls this, and has finished with `storage` on return.
  template <class CursorA, class Arguments>
  static __device__ void multiply(CursorA a, const Arguments& in, const TileWork& work, Storage& storage,
                                  typename Base::Sums& sums) {
    const int matrix = in.b.matrix(work.batch), warp = uniform(threadIdx.x / 32);
    int next = last_iteration(work);
    const auto load = [&](Stage& stage, auto exact) {
      if (next >= work.k_begin) {
        using Own = Accesses<ThreadMapA>;
        const Place first = Own::first();
        CUTE_UNROLL
        for (int i = 0; i < Own::kCount; ++i) {
          a.template copy<decltype(exact)::value>(stage.a.at(first.position + Own::from_first(i).position, first.k), i);
        }
        CUTE_UNROLL
        for (int sum = 0; sum < Base::kSums; ++sum) {
          B::template load<Base::kThreads>(sum ? in.b_up : in.b, matrix, work.column, in.n - work.column, next,
                                           stage.b[sum]);
        }
      }
      a.retreat();
      --next;
      cp_async_fence();
    };

    CUTE_NO_UNROLL
    for (int stage = 0; stage < Stages - 1; ++stage) load(storage[stage], cute::true_type{});
    CUTE_UNROLL
    for (auto& slice : sums) {
      CUTE_UNROLL
      for (Fragment& fragment : slice) fragment = {};
    }
    CUTE_NO_UNROLL
    for (int stage = 0; next + Stages > work.k_begin; stage = stage + 1 == Stages ? 0 : stage + 1) {
      cp_async_wait<Stages - 2>();
      __syncthreads();
      load(storage[stage ? stage - 1 : Stages - 1], cute::false_type{});
      multiply_stage(storage[stage], warp, sums);
    }
    __syncthreads();
  }

 private:
  static __device__ void multiply_stage(Stage& stage, int warp, typename Base::Sums& sums) {
    constexpr int kMmaM = Base::kRows / 16, kFragments = Base::kColumns / 8, kRun = Base::WarpStrip::kMmaN;
    const auto read_a = stage.a.as_a(Base::strip_row(warp));
    typename B::Reader readers[kFragments];
    CUTE_UNROLL
    for (int part = 0; part < 4; ++part) {
      Block a[2][kMmaM];
      CUTE_UNROLL
      for (int i = 0; i < 2 * kMmaM; ++i) {
        read_a(i % kMmaM * 16, 32 * part + i / kMmaM * 16, a[i / kMmaM][i % kMmaM]);
      }
      CUTE_UNROLL
      for (int n = 0; n < kFragments; ++n) {
        uint32_t pairs[4];
        readers[n].read(stage.b[n / kRun], Base::strip_column(warp) + n % kRun * 8 + fragment_row(), part, pairs);
        CUTE_UNROLL
        for (int i = 0; i < 2 * kMmaM; ++i) {
          multiply_add<typename A::Element>(sums[i % kMmaM][n].values, a[i / kMmaM][i % kMmaM], pairs + i / kMmaM * 2);
        }
      }
    }
  }
};

}  // namespace codegen::sm80
