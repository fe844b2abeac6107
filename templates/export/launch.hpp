// What an exported launcher needs: tensor maps, and a launch from a kernel's address. It links to the runtime alone.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

namespace codegen::host {

inline const void* at(const void* data, int64_t bytes) { return static_cast<const char*>(data) + bytes; }

// Every list starts with the innermost axis.
struct Map {
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  int64_t extents[5], strides[4], box[5];     // the strides are in bytes
  int64_t lower[3]{}, upper[3]{}, walk[3]{};  // of an im2col walk, if it has strides

  int rank() const { return std::find(extents, extents + 5, 0) - extents; }

  // Whether it does not start with 128 KiB of dense data.
  bool is_small() const {
    const bool halves = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    int64_t covered = extents[0] * (type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : halves ? 2 : 4);
    for (int axis = 1; axis < rank(); ++axis) {
      if (extents[axis] > 1 && strides[axis - 1] == covered) covered *= extents[axis], axis = 0;
    }
    return covered < 128 * 1024;
  }
};

// Remembers whether any encoding failed.
class Maps {
 public:
  CUtensorMap encode(const void* data, const Map& x) {
    static const auto tiled = find<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
    static const auto im2col = find<decltype(&cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
    CUtensorMap map{};
    cuuint64_t extents[5], strides[4];
    cuuint32_t box[5], steps[5] = {1, 1, 1, 1, 1};
    int lower[3], upper[3];
    std::copy_n(x.extents, 5, extents), std::copy_n(x.strides, 4, strides), std::copy_n(x.box, 5, box);
    std::copy_n(x.lower, 3, lower), std::copy_n(x.upper, 3, upper);
    if (x.walk[0]) std::copy_n(x.walk, x.rank() - 2, steps + 1);
    void* address = const_cast<void*>(data);
    constexpr auto kOrder = CU_TENSOR_MAP_INTERLEAVE_NONE;
    constexpr auto kFill = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
    const auto ahead = strides[0] % 256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
    failed_ |= !tiled || !im2col ||
               (x.walk[0] ? im2col(&map, x.type, x.rank(), address, extents, strides, lower, upper, box[0], box[1],
                                   steps, kOrder, x.swizzle, ahead, kFill)
                          : tiled(&map, x.type, x.rank(), address, extents, strides, box, steps, kOrder, x.swizzle,
                                  ahead, kFill));
    // Drivers up to 13.1 set a bit that is only safe if the tensor's first 128 KiB are mapped.
    int version = 0;
    if (x.is_small() && !cudaDriverGetVersion(&version) && version <= 13010) map.opaque[1] &= ~(uint64_t(1) << 21);
    return map;
  }

  bool failed() const { return failed_; }

 private:
  template <class Function>
  static Function find(const char* name) {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
    return reinterpret_cast<Function>(function);
  }

  bool failed_ = false;
};

struct Grid {
  int64_t blocks;
  int threads, shared_bytes;
  bool early;  // the kernel waits for its inputs itself, so it may start before the one before it ends
};

// Each argument has the size of the kernel's parameter.
template <class... Arguments>
cudaError_t launch(const void* kernel, Grid grid, cudaStream_t stream, const Maps& maps,
                   const Arguments&... arguments) {
  if (maps.failed()) return cudaErrorInvalidValue;
  if (auto error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes))
    return error;
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes), stream,
                                  &overlap,          grid.early};
  void* addresses[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  return cudaLaunchKernelExC(&config, kernel, addresses);
}

}  // namespace codegen::host
