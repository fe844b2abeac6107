// What an exported launcher needs: tensor maps, and a launch from a kernel's address. It links to the runtime alone.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace codegen::host {

inline const void* at(const void* data, int64_t bytes) { return static_cast<const char*>(data) + bytes; }

// Every list starts with the innermost axis.
struct Map {
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion promotion;
  bool small;  // it does not start with 128 KiB of dense data
  cuuint64_t extents[5], strides[4];
  cuuint32_t box[5];
  int lower[2], upper[2];  // of an im2col walk
  cuuint32_t walk[2];      // its strides, or zeros
};

// Remembers whether any encoding failed.
class Maps {
 public:
  CUtensorMap encode(const void* data, const Map& x) {
    static const auto tiled = find<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
    static const auto im2col = find<decltype(&cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
    CUtensorMap map{};
    cuuint32_t rank = 0, steps[5] = {1, x.walk[0] ? x.walk[0] : 1, x.walk[0] ? x.walk[1] : 1, 1, 1};
    while (rank < 5 && x.extents[rank]) ++rank;
    void* address = const_cast<void*>(data);
    constexpr auto kOrder = CU_TENSOR_MAP_INTERLEAVE_NONE;
    constexpr auto kFill = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
    failed_ |= !tiled || !im2col ||
               (x.walk[0] ? im2col(&map, x.type, rank, address, x.extents, x.strides, x.lower, x.upper, x.box[0],
                                   x.box[1], steps, kOrder, x.swizzle, x.promotion, kFill)
                          : tiled(&map, x.type, rank, address, x.extents, x.strides, x.box, steps, kOrder, x.swizzle,
                                  x.promotion, kFill));
    // Drivers up to 13.1 set a bit that is only safe if the tensor's first 128 KiB are mapped.
    int version = 0;
    if (x.small && !cudaDriverGetVersion(&version) && version <= 13010) map.opaque[1] &= ~(uint64_t(1) << 21);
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
  int blocks, threads, shared_bytes;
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
