// Writes boxes to the outputs, 16 bytes a lane where their rows allow. Each warp has its own buffer, so that warps
// never wait for each other in the epilogue.
#pragma once

#include <codegen/store.cuh>

namespace codegen::sm80 {

template <int BufferBytes>
class VectorStore {
 public:
  static constexpr int kWarpBytes = BufferBytes;

  __device__ explicit VectorStore(char* buffer) : buffer_(buffer) {}

  template <class Element, class Box, class Strip>
  __device__ void write(const Output<Element>& output, const Box& box, const Strip& strip, int row, int column) const {
    stage(box, [&](char* buffer) {
      if (output.mapped) {
        Box::template scatter<uint4>(output, strip, buffer, row, column);
      } else {
        Box::template scatter<Element>(output, strip, buffer, row, column);
      }
    });
  }

  template <class Box, class Read>
  __device__ void stage(const Box& box, const Read& read) const {
    static_assert(Box::kBytes <= BufferBytes);
    __syncwarp();
    box.stage_pairs(buffer_);
    __syncwarp();
    read(buffer_);
  }

 private:
  char* buffer_;
};

}  // namespace codegen::sm80
