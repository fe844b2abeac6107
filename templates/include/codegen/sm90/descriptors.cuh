// How TMA and wgmma are told where a tile is.
#pragma once

#include <codegen/swizzle.cuh>

namespace codegen::sm90 {

using TensorMap = cute::TmaDescriptor;
using Major = cute::GMMA::Major;

// Stages of a tile that is Extent along M or N and Depth along K, in slabs whose rows are Inner contiguous elements.
// CuTe can derive the descriptors from a layout, but that algebra is a third of the time that a kernel takes to
// compile.
template <class Element, Major Order, int Inner, int Extent, int Depth>
class Descriptors {
  // Distances are in units of 16 bytes.
  static constexpr int kRow = Inner * sizeof(Element) / 16, kStage = Extent * Depth * sizeof(Element) / 16;
  static constexpr int kSteps = Depth * sizeof(Element) / 32;
  static constexpr bool kKMajor = Order == Major::K;
  static constexpr int kSlab = (kKMajor ? Extent : Depth) * kRow;

  static constexpr __device__ int along_extent(int position) {
    return kKMajor ? position * kRow : position / Inner * kSlab;
  }

 public:
  // (1, slice, step along K, stage), from `first` along M or N. The MmaM slices are MmaStride apart.
  template <int Stages, int MmaM = 1, int MmaStride = 0>
  static __device__ auto of(const void* stages, unsigned first = 0) {
    using namespace cute;
    using Swizzle = SM90::GMMA::LayoutType;
    GmmaDescriptor start;
    start.bitfield.start_address_ = (cast_smem_ptr_to_uint(stages) >> 4) + along_extent(first);
    start.bitfield.layout_type_ = uint8_t(kRow == 8   ? Swizzle::B128
                                          : kRow == 4 ? Swizzle::B64
                                          : kRow == 2 ? Swizzle::B32
                                                      : Swizzle::INTERLEAVE);
    start.bitfield.stride_byte_offset_ = kRow == 1 ? kSlab : 8 * kRow;
    start.bitfield.leading_byte_offset_ = kKMajor ? 1 : kRow == 1 ? 8 : kSlab;
    constexpr int kSlabSteps = kKMajor ? kRow / 2 : kSteps, kStep = kKMajor ? 2 : 16 * kRow;
    using Steps = Layout<Shape<_1, Int<MmaM>, Shape<Int<kSlabSteps>, Int<kSteps / kSlabSteps>>, Int<Stages>>,
                         Stride<_0, Int<along_extent(MmaStride)>, Stride<Int<kStep>, Int<kSlab>>, Int<kStage>>>;
    return Tensor<ViewEngine<SM90::GMMA::DescriptorIterator>, Steps>({{start}}, {});
  }
};

// What is read only once should be the first to leave L2. Otherwise a model's weights, as they stream through, push out
// the activations and the kernels' own code, and each instruction of an epilogue then waits for memory.
__device__ __forceinline__ uint64_t cache_hint(bool read_once) {
  return uint64_t(read_once ? cute::TMA::CacheHintSm90::EVICT_FIRST : cute::TMA::CacheHintSm90::EVICT_NORMAL);
}

}  // namespace codegen::sm90
