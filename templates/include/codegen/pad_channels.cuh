// Copies an image or a filter, of any strides and type, to one whose channels are padded with zeros.
#pragma once

#include <codegen/any_type.cuh>
#include <codegen/dependency.cuh>

namespace codegen::pad_channels {

constexpr int kThreads = 256;
constexpr int kAxes = 4;  // besides the channels

struct Axis {
  int extent;
  int64_t source_stride, target_stride;
};

struct Channels {
  int count, padded;
  int64_t source_stride;
};

// Correct for any number of blocks. The last axis is walked fastest, and those of extent 1 come first.
__device__ __forceinline__ void run(const void* source, AnyType from, void* target, AnyType to,
                                    const Channels& channels, const Axis (&axes)[kAxes]) {
  wait_for_inputs();
  release_next_kernel();
  const unsigned runs = channels.padded / kRun;
  const unsigned items = runs * axes[0].extent * axes[1].extent * axes[2].extent * axes[3].extent;
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < items; item += gridDim.x * kThreads) {
    unsigned rest = item / runs;
    const int channel = (item - rest * runs) * kRun;
    int64_t read_at = 0, write_at = channel;
#pragma unroll
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      const bool outermost = axis == 0 || axes[axis - 1].extent == 1;
      const unsigned index = outermost ? rest : rest % axes[axis].extent;
      read_at += index * axes[axis].source_stride;
      write_at += index * axes[axis].target_stride;
      if (outermost) break;
      rest /= axes[axis].extent;
    }
    Run run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      run.values[i] =
          channel + i < channels.count ? from.read(source, read_at + (channel + i) * channels.source_stride) : 0.0f;
    }
    to.write_run(target, write_at, run);
  }
}

}  // namespace codegen::pad_channels
