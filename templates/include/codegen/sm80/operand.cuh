// How a thread copies its share of each stage of A or B.
//
// A cursor goes along K backwards. Only its first stage can then run over the end of K, and the mainloop asks for Exact
// copies, which fill with zeros, only while it fills the pipeline. Rows beyond M or N are left as they are: they reach
// only parts of the output that are never stored. Every cursor has:
//
//   copy<Exact>(target, access)  starts one of the thread's 16-byte copies
//   retreat()                    goes to the stage before
//   stop()                       makes all later copies harmless
#pragma once

#include <codegen/sm80/copy.cuh>
#include <codegen/tiles.cuh>

namespace codegen::sm80 {

enum class Major { K, MN };

struct TiledMatrix {
  const void* data;
  int64_t stride, batch_stride;  // in bytes
};

template <class Element_, Major Order>
struct TiledOperand {
  using Element = Element_;
  using Matrix = TiledMatrix;
  static constexpr bool kKMajor = Order == Major::K;
};

// A place in a stage: along M or N, and along K.
struct Place {
  int position, k;
};

// Where a thread's copies go, by one of CUTLASS's thread maps.
template <class ThreadMap, bool KMajor = true>
struct Accesses {
  static constexpr int kCount = ThreadMap::Iterations::kCount;

  static __device__ Place first() {
    const auto offset = ThreadMap::initial_offset(threadIdx.x);
    return place(offset.contiguous(), offset.strided());
  }

  static constexpr __device__ Place from_first(int access) {
    constexpr int kAcross = ThreadMap::Iterations::kContiguous;
    return place(access % kAcross * ThreadMap::Delta::kContiguous, access / kAcross * ThreadMap::Delta::kStrided);
  }

 private:
  static constexpr __device__ Place place(int contiguous, int strided) {
    return KMajor ? Place{strided, contiguous} : Place{contiguous, strided};
  }
};

__device__ __forceinline__ int last_iteration(const TileWork& work) { return work.k_begin + work.k_count - 1; }

// With a Run, the tile has that many columns of one matrix and then of the other, in turn. Runs and the thread map are
// then powers of two, so a thread's first place and the distances from it can be mapped separately.
template <class Operand, class ThreadMap, int TileK, int Run = 0>
class TiledCursor {
  using Own = Accesses<ThreadMap, Operand::kKMajor>;
  static constexpr int kSize = sizeof(typename Operand::Element);

 public:
  // The tile starts at `start` of `extent`, along M or N.
  __device__ TiledCursor(const TiledMatrix& matrix, const TiledMatrix& other, const TileWork& work, int start,
                         int extent, int depth) {
    const Place own = Own::first();
    const Place at{start + in_matrix(own.position), last_iteration(work) * TileK + own.k};
    left_ = {extent - at.position, depth - at.k};
    CUTE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const TiledMatrix x = side || in_other(own.position) ? other : matrix;
      strides_[side] = x.stride;
      data_[side] = static_cast<const char*>(x.data) + work.batch * x.batch_stride + bytes(at, side);
    }
  }

  template <bool Exact>
  __device__ void copy(void* target, int access) const {
    const Place by = Own::from_first(access), at{in_matrix(by.position), by.k};
    const int side = in_other(by.position);
    const char* source = data_[side] + bytes(at, side);
    if constexpr (!Exact) {
      copy_if(target, source, at.position < left_.position);
    } else if constexpr (Operand::kKMajor) {
      copy_rest(target, source, at.position < left_.position ? ::min(left_.k - at.k, 16) * kSize : 0);
    } else {
      copy_rest(target, source, at.k < left_.k ? ::min(left_.position - at.position, 16) * kSize : 0);
    }
  }

  __device__ void retreat() {
    left_.k += TileK;
    CUTE_UNROLL
    for (int side = 0; side < 2; ++side) {
      data_[side] -= bytes({0, TileK}, side);
      asm("" : "+l"(data_[side]));  // or the compiler keeps a pointer for every access
    }
  }

  __device__ void stop() { left_.position = 0; }

 private:
  static constexpr int kRun = Run ? Run : 1 << 29;

  static constexpr __device__ bool in_other(unsigned position) { return Run && position / kRun % 2; }
  static constexpr __device__ int in_matrix(unsigned position) {
    return Run ? position / (2 * kRun) * kRun + position % kRun : position;
  }

  __device__ int64_t bytes(Place at, int side) const {
    return Operand::kKMajor ? at.position * strides_[side] + int64_t(at.k) * kSize
                            : at.k * strides_[side] + int64_t(at.position) * kSize;
  }

  const char* data_[2];
  int64_t strides_[2];
  Place left_;
};

}  // namespace codegen::sm80
