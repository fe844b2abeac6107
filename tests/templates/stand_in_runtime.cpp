// As much of CUDA's runtime as an exported launcher calls. It hands each launch to `note`.
#include <cuda.h>
#include <cuda_runtime.h>

extern "C" {
void (*note)(int blocks, void** arguments);

// A tensor map is its extents.
CUresult encode(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void*, const cuuint64_t* extents) {
  for (cuuint32_t axis = 0; axis < rank; ++axis) map->opaque[2 + axis] = extents[axis];
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  return *function = reinterpret_cast<void*>(encode), cudaSuccess;
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void** arguments) {
  return note(config->gridDim.x, arguments), cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int*) { return cudaSuccess; }
cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
}
