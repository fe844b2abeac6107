// Programmatic dependent launch. A kernel may start while the one before it in the stream is still
// running, so it must not touch global memory until it has called wait_for_inputs(). GPUs before Hopper have none.
#pragma once

namespace codegen {

__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel take each SM as we leave it. That kernel still waits for all of our writes.
// Where several blocks fit on an SM, call it after wait_for_inputs(). Otherwise a queue of waiting kernels fills
// every place, and each later one crowds onto the few SMs that have just been left.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// An operand written x[()].
template <class Value = float, class Element>
__device__ __forceinline__ Value load_scalar(const Element* data) {
  wait_for_inputs();
  return Value(*data);
}

}  // namespace codegen
