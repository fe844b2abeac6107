// Multiplies by a quantized B, which is converted in registers and never expanded in memory. Its codes are already in
// the order that mma.sync wants.
#pragma once

#include <codegen/float4.cuh>
#include <codegen/sm80/stages.cuh>
#include <codegen/sm80/warps.cuh>

namespace codegen::sm80 {

struct QuantizedMatrix : PackedCodes {
  const void* factors;
  int64_t plane_stride, group_stride, matrix_stride;  // in bytes
  int planes, groups;
};

template <class Base>  // Codes or Float4Codes
struct QuantizedOperand : Base {
  using Matrix = QuantizedMatrix;

  // Stage `k` of one matrix from this column on, of which `inside` are in bounds. Absent factors become zeros.
  template <int Threads>
  static __device__ void load(const Matrix& b, int matrix, int column, int inside, int k, typename Base::Stage& stage) {
    constexpr int kRun = Base::kRun, kSize = sizeof(typename Base::Factor), kVector = 16 / kSize;
    CUTE_UNROLL
    for (int slab = 0; slab < Base::kSlabs; ++slab) {
      const char* source = b.at(matrix, k * Base::kSlabs + slab, column);
      for_each<4 * kRun, Threads>([&](int i) { copy_if(stage.codes[slab][0] + i, source + 16 * i, i / 4 < inside); });
    }
    for_each<Base::kGroups * Base::kPlanes * kRun / kVector, Threads>([&](unsigned i) {
      const int x = i % (kRun / kVector) * kVector, row = i / (kRun / kVector);
      const int plane = row % Base::kPlanes - b.first_plane, group = Base::first_group(b, k) + row / Base::kPlanes;
      const int64_t offset = matrix * b.matrix_stride + group * b.group_stride + plane * b.plane_stride;
      copy_rest(stage.factors[0][0] + kVector * i,
                static_cast<const char*>(b.factors) + offset + kSize * int64_t(column + x),
                unsigned(plane) < b.planes && group < b.groups ? kSize * ::min(inside - x, kVector) : 0);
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
  using TileA = StagedRows<typename A::Element, Base::kTileM, Base::kTileK, Base::kThreads>;
  using ThreadMapA = typename TileA::ThreadMap;
  static constexpr bool kIntegerSums = false;
  static_assert(Base::kTileK == B::kDepth && Base::kTileN == Base::kSums * B::kRun);

  struct Stage {
    TileA a;
    typename B::Stage b[Base::kSums];
  };
  using Storage = Stage[Stages];

  template <class CursorA, class Arguments>
  static __device__ void multiply(CursorA a, const Arguments& in, const TileWork& work, Storage& storage,
                                  typename Base::Sums& sums) {
    const int warp = uniform(threadIdx.x / 32);
    take_stages(a, in, work, storage, sums, [&](Stage& stage) { multiply_stage(stage, warp, sums); });
  }

 protected:
  template <class CursorA, class Arguments, class Multiply>
  static __device__ void take_stages(CursorA& a, const Arguments& in, const TileWork& work, Storage& storage,
                                     typename Base::Sums& sums, Multiply multiply) {
    const int matrix = in.b.matrix(work.batch);
    const auto load = [&](Stage& stage, int k, auto exact) {
      stage.a.template load<decltype(exact)::value>(a);
      CUTE_UNROLL
      for (int sum = 0; sum < Base::kSums; ++sum) {
        B::template load<Base::kThreads>(sum ? in.b_up : in.b, matrix, work.column, in.n - work.column, k,
                                         stage.b[sum]);
      }
    };
    run_stages(storage, work, sums, load, multiply);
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
