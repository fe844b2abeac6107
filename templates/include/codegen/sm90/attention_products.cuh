// Attention's two products on wgmma: scores = Q K^T from shared memory, and sums += weights V with the weights in
// registers. Each is started here, as one batch, and is still running on return.
#pragma once

#include <codegen/sm90/attention_registers.cuh>
#include <codegen/sm90/descriptors.cuh>

namespace codegen::sm90 {

template <class Kernel>
class AttentionProducts {
  using Q = typename Kernel::Q;
  using K = typename Kernel::K;
  using V = typename Kernel::V;
  using Element = typename V::Element;  // and of the weights

 public:
  static constexpr int kGroups = cute::size<0>(typename Kernel::WarpLayout{}) / 4;
  static constexpr int kAcross = cute::size<1>(typename Kernel::WarpLayout{});  // warpgroups that share out V's columns
  static constexpr int kMmaM = Q::kRows / (64 * kGroups), kKeys = K::kRows, kColumns = V::kElements / kKeys / kAcross;
  static_assert(Q::kRows % (64 * kGroups) == 0, "the warpgroups must divide the tile's rows");

  using Scores = attention::Accumulators<kMmaM, kKeys>;
  using Sums = attention::Accumulators<kMmaM, kColumns>;
  using Weights = Narrowed<Scores>;

  struct WithoutV {
    alignas(1024) typename Q::Element q[Kernel::kQueryStages][Q::kElements];
    alignas(1024) typename K::Element k[Kernel::kStages][K::kElements];
  };
  struct WithV : WithoutV {
    alignas(1024) Element v[Kernel::kStages][V::kElements];
  };
  using Storage = cute::conditional_t<(kAcross > 1), WithoutV, WithV>;  // so wide a V lies in K's stages

  __device__ AttentionProducts(Storage& storage, int group, int across = 0)
      : storage_(storage), group_(group), across_(across) {}

  __device__ void start_scores(int q_stage, int k_stage, Scores& scores) const {
    using namespace cute;
    MMA_Atom<typename Kernel::ScoreInstruction> mma;
    const Tensor q = AlongRows<Q>::template of<Kernel::kQueryStages, kMmaM, 64 * kGroups>(storage_.q, 64 * group_);
    const Tensor k = AlongRows<K>::template of<Kernel::kStages>(storage_.k);
    Tensor result = tensor(scores);
    fence(scores);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < ceil_div(Kernel::kHeadDim, 32 / int(sizeof(typename Q::Element))); ++step) {
      mma.accumulate_ = step ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
      gemm(mma, q(_, _, step, q_stage), k(_, _, step, k_stage), result);
    }
    warpgroup_commit_batch();
  }

  __device__ void start_sums(Weights& weights, int v_stage, Sums& sums) const {
    using namespace cute;
    const MMA_Atom<typename Kernel::ValueInstruction> mma;
    const Tensor v = values();
    const Tensor p = make_tensor(make_rmem_ptr(reinterpret_cast<Element*>(&weights)),
                                 Layout<Shape<Shape<_2, _2, _2>, Int<kMmaM>, Int<kKeys / 16>>,
                                        Stride<Stride<_1, _2, _4>, Int<kKeys / 2>, _8>>{});
    Tensor result = tensor(sums);
    fence(weights);
    fence(sums);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) gemm(mma, p(_, _, step), v(_, _, step, v_stage), result);
    warpgroup_commit_batch();
  }

  // Waits until at most Later batches that were started after the one into `result` are still running.
  template <int Later, class Result>
  static __device__ void finish(Result& result) {
    cute::warpgroup_wait<Later>();
    fence(result);
  }

  static __device__ Weights narrow(const Scores& scores) { return narrowed<Element>(scores); }

 private:
  // For a tile whose rows run along the product's inner axis.
  template <class Slabs>
  using AlongRows = Descriptors<typename Slabs::Element, Major::K, Slabs::kInner, Slabs::kRows, Slabs::kWidth>;

  __device__ auto values() const {
    if constexpr (kAcross > 1) {
      return Descriptors<Element, Major::MN, V::kInner, K::kWidth, kKeys>::template of<Kernel::kStages>(
          storage_.k, across_ * kColumns);
    } else if constexpr (V::kRowPerKey) {
      return Descriptors<Element, Major::MN, V::kInner, kColumns, kKeys>::template of<Kernel::kStages>(storage_.v);
    } else {
      return AlongRows<V>::template of<Kernel::kStages>(storage_.v);
    }
  }

  Storage& storage_;
  int group_, across_;
};

}  // namespace codegen::sm90
