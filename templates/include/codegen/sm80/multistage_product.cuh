// Multiplies tiles of A and B with CUTLASS's multistage mainloop, and its shared-memory layouts and warp-level product.
// Only the loads are ours, because its own iterators take neither a ragged row, nor a gather, nor gate and up.
#pragma once

#include <codegen/sm80/operand.cuh>
#include <codegen/sm80/warps.cuh>
#include <codegen/summing.cuh>
//
#include <cutlass/gemm/threadblock/default_mma_core_sm80.h>

// The mainloop hands whatever an iterator gives it to one of these two, chosen by a cache operation. One that cp.async
// does not have is ours, and leaves the copy to the iterator. The first is for the prologue, and the second for the
// loop.
namespace cutlass::arch {

constexpr auto kByCursor = CacheOperation::Volatile;

template <>
struct cp_async_zfill<16, kByCursor> {
  template <class Iterator>
  __device__ cp_async_zfill(void* target, const Iterator* at, bool) {
    at->cursor.template copy<true>(target, at->access);
  }
};

template <>
struct cp_async<16, kByCursor> {
  template <class Iterator>
  __device__ cp_async(void* target, const Iterator* at, bool) {
    at->cursor.template copy<false>(target, at->access);
  }
};

// CUTLASS's only int8 product saturates, which would make a sum depend on where K is cut.
struct Wrapping;
using Saturating = Mma<gemm::GemmShape<16, 8, 32>, 32, int8_t, layout::RowMajor, int8_t, layout::ColumnMajor, int,
                       layout::RowMajor, OpMultiplyAddSaturate>;

template <>
struct Mma<Saturating::Shape, 32, int8_t, layout::RowMajor, int8_t, layout::ColumnMajor, int, layout::RowMajor,
           Wrapping> : Saturating {
  __device__ void operator()(FragmentC& sums, const FragmentA& x, const FragmentB& y, const FragmentC& before) const {
    const auto words = [](const auto& fragment) { return reinterpret_cast<const uint32_t*>(&fragment); };
    const uint32_t *a = words(x), *b = words(y), *c = words(before);
    auto* d = reinterpret_cast<uint32_t*>(&sums);
    cute::SM80_16x8x32_S32S8S8S32_TN::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2],
                                          c[3]);
  }
};

}  // namespace cutlass::arch

namespace codegen::sm80 {

// A cursor, as the mainloop expects to find one.
template <class Cursor, class Element_, class ThreadMap_>
struct AccessIterator {
  using Element = Element_;
  using ThreadMap = ThreadMap_;
  using AccessType = cutlass::Array<Element, ThreadMap::kElementsPerAccess>;
  static constexpr int kAccessesPerVector = 1;

  Cursor cursor;
  int access;

  __device__ void set_iteration_index(int index) { access = index; }
  __device__ void operator++() { ++access; }
  __device__ void add_tile_offset(cutlass::MatrixCoord) { cursor.retreat(); }
  __device__ void clear_mask(bool finished) {
    if (finished) cursor.stop();
  }
  __device__ const AccessIterator* get() const { return this; }
  __device__ bool valid() const { return true; }
};

// CUTLASS's own split of fp32 turns an infinity into NaN.
template <class WarpProduct>
struct Splitting : WarpProduct {
  template <class PartsA, class PartsB, class A, class B>
  __device__ void transform(PartsA& parts_a, PartsB& parts_b, const A& a, const B& b) const {
    split(parts_a, a);
    split(parts_b, b);
  }

 private:
  template <class Parts, class Whole>
  static __device__ void split(Parts& parts, const Whole& whole) {
    CUTE_UNROLL
    for (int i = 0; i < Whole::kElements; ++i) {
      parts[i] = tfloat32_t::bitcast(__float_as_uint(whole[i]));
      parts[Whole::kElements + i] = tfloat32_t::bitcast(remainder_of(__float_as_uint(whole[i])));
    }
  }
};

template <class TileShape, class WarpLayout, class A_, class B_, int Stages, int Matrices, Summing How>
struct MultistageProduct : Warps<TileShape, WarpLayout, Matrices> {
  using A = A_;
  using B = B_;
  using Base = typename MultistageProduct::Warps;
  static constexpr bool kIntegerSums = cute::is_same_v<typename A::Element, int8_t>;

 private:
  template <int M, int N, int K>
  using Shape = cutlass::gemm::GemmShape<M, N, K>;
  using Row = cutlass::layout::RowMajor;
  using Column = cutlass::layout::ColumnMajor;
  using Sum = cute::conditional_t<kIntegerSums, int, float>;

  // For fp8, the plain operator promotes its sums.
  using Unsplit = cute::conditional_t<How == Summing::kPlain && sizeof(typename A::Element) == 1,
                                      cutlass::arch::OpMultiplyAddFastAccum, cutlass::arch::OpMultiplyAdd>;
  using Math =
      cute::conditional_t<kIntegerSums, cutlass::arch::Wrapping,
                          cute::conditional_t<How == Summing::kSplit, cutlass::arch::OpMultiplyAddFastF32, Unsplit>>;

  using Core = cutlass::gemm::threadblock::DefaultMmaCore<
      Shape<Base::kTileM, Base::kTileN, Base::kTileK>, Shape<Base::kRows, Base::kColumns, Base::kTileK>,
      Shape<16, 8, 32 / sizeof(typename A::Element)>, typename A::Element, cute::conditional_t<A::kKMajor, Row, Column>,
      typename B::Element, cute::conditional_t<B::kKMajor, Column, Row>, Sum, Row, cutlass::arch::OpClassTensorOp,
      Stages, Math>;
  using WarpProduct = typename Core::MmaTensorOp;
  using NoPadding = cutlass::MatrixShape<0, 0>;
  using Policy = cutlass::gemm::threadblock::MmaPolicy<
      cute::conditional_t<How == Summing::kSplit, Splitting<WarpProduct>, WarpProduct>, NoPadding, NoPadding>;

 public:
  using ThreadMapA = typename Core::IteratorThreadMapA;
  using ThreadMapB = typename Core::IteratorThreadMapB;
  using Storage = typename cutlass::gemm::threadblock::MmaBase<typename Core::Shape, Policy, Stages>::SharedStorage;

  // The whole block calls this, and has finished with `storage` on return.
  template <class CursorA, class Arguments>
  static __device__ void multiply(const CursorA& a, const Arguments& in, const TileWork& work, Storage& storage,
                                  typename Base::Sums& sums) {
    using CursorB = TiledCursor<B, ThreadMapB, Base::kTileK, (Matrices > 1) ? Base::WarpStrip::kColumns : 0>;
    multiply_by(a, [&] { return CursorB(in.b, in.b_up, work, work.column, in.n, in.k); }, work, storage, sums);
  }

  // The same, with a function that makes the cursor over B.
  template <class CursorA, class MakeB>
  static __device__ void multiply_by(const CursorA& a, MakeB make_b, const TileWork& work, Storage& storage,
                                     typename Base::Sums& sums) {
    using CursorB = decltype(make_b());
    using Mma = cutlass::gemm::threadblock::MmaMultistage<
        typename Core::Shape, AccessIterator<CursorA, typename A::Element, ThreadMapA>, typename Core::SmemIteratorA,
        cutlass::arch::kByCursor, AccessIterator<CursorB, typename B::Element, ThreadMapB>,
        typename Core::SmemIteratorB, cutlass::arch::kByCursor, Sum, Row, Policy, Stages>;

    Mma mma(storage, threadIdx.x, uniform(threadIdx.x / 32), lane_index());
    typename Mma::FragmentC accumulators;
    accumulators.clear();
    mma(work.k_count, accumulators, {a}, {make_b()}, accumulators);

    constexpr int kMmaM = Base::kRows / 16;  // its fragments go down the slices first
    CUTE_UNROLL
    for (int i = 0; i < Mma::FragmentC::kElements; ++i) {
      sums[i / 4 % kMmaM][i / 4 / kMmaM].values[i % 4] = reinterpret_cast<const float&>(accumulators[i]);
    }
  }
};

}  // namespace codegen::sm80
