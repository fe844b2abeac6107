// The port of one more product, which the epilogue adds to a sum. Each warp multiplies its own strip of it, straight
// from global memory. So it goes with any format, skeleton and schedule, and suits a short K, as an adapter has.
#pragma once

#include <codegen/epilogue/program.cuh>
#include <codegen/sm80/slabs.cuh>

namespace codegen {

// B's first 16 of K are loaded Lookahead fragments ahead. The rest of K is loaded when it is needed.
//
// A TMA store's fence waits for all of a warp's loads, so loading each slice of A ahead would hide nothing. Those that
// are not held during the mainloop are loaded together, once the first slices' sums have left room for them.
template <class Element, int Lookahead>
struct Addend {
  const Element* a;  // its rows are contiguous
  int64_t a_stride, a_batch_stride;
  const Element* b;  // one of its strides is 1, and that along K if it is over 16
  int64_t b_stride, b_k_stride, b_batch_stride;
  int depth;  // even, and a multiple of 8 if it is over 16

  template <class Strip>
  class Reader {
    static constexpr int kWidth = Strip::kMmaN, kBatch = cute::min(4, kWidth);
    static constexpr bool kHoldsAll = kWidth <= Lookahead;
    static constexpr int kHeld = kHoldsAll ? kWidth : Lookahead, kSlices = cute::min(4, Strip::kMmaM);

   public:
    static constexpr int kHeldRegisters = 2 * kHeld + 4 * kSlices;

    __device__ Reader(const Addend& x, const Strip& strip) : x_(x), strip_(strip) {}

    __device__ void prepare(int step) {
      CUTE_UNROLL
      for (int slice = 0; slice < kSlices && step == 0; ++slice) load_a(slice);
      CUTE_UNROLL
      for (int fragment = 0; fragment < kHeld; ++fragment) {
        if (step == fragment * (kPreparingSteps - 1) / kHeld) load_b(fragment);
      }
      if (step == kPreparingSteps - 1) prefetch();
    }

    __device__ Fragment operator()(int fragment) {
      const int place = fragment % kWidth % kBatch;
      if (place == 0) multiply_rest(fragment);
      auto& b = b_[fragment % kHeld];
      if ((fragment < kWidth || !kHoldsAll) && turned()) b[0] = transposed(b[0]), b[1] = transposed(b[1]);
      sm80::multiply_add<Element>(batch_[place].values, a_[fragment / kWidth], b);
      CUTE_UNROLL
      for (int slice = kSlices; slice < Strip::kMmaM && fragment == kSlices * kWidth - 1; ++slice) load_a(slice);
      if (!kHoldsAll && fragment + kHeld < Strip::kFragments) load_b(fragment + kHeld);
      return batch_[place];
    }

   private:
    template <class T>
    static __device__ T load(const Element* source, bool wanted) {
      return wanted ? *reinterpret_cast<const T*>(source) : T{};
    }

    static __device__ uint32_t transposed(uint32_t x) {
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));
      return x;
    }

    __device__ bool turned() const { return x_.b_k_stride != 1; }

    // From this lane's row of a slice's upper or lower half.
    template <class T>
    __device__ T read_a(int slice, int half, int k) const {
      const int row = strip_.lane_row(0, 0), offset = slice * Strip::kMmaStride + 8 * half;
      const Element* first = x_.a + strip_.batch * x_.a_batch_stride + row * x_.a_stride + k;
      return load<T>(first + offset * x_.a_stride, k < x_.depth && offset < strip_.rows - row);
    }

    __device__ const Element* column_of_b(int offset) const {
      return x_.b + strip_.batch * x_.b_batch_stride + (strip_.column + offset) * x_.b_stride;
    }

    __device__ void load_a(int slice) {
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) a_[slice][i] = read_a<uint32_t>(slice, i % 2, i / 2 * 8 + fragment_column());
    }

    // A lane takes two elements that are adjacent in memory.
    __device__ void load_b(int fragment) {
      const int column = turned() ? fragment_column() : fragment_row(),
                k = turned() ? fragment_row() : fragment_column();
      const int offset = fragment % kWidth * 8;
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Element* first = column_of_b(column) + (k + 8 * half) * x_.b_k_stride;
        const bool wanted = k + 8 * half < x_.depth && offset < strip_.columns - strip_.column - column;
        b_[fragment % kHeld][half] = load<uint32_t>(first + offset * x_.b_stride, wanted);
      }
    }

    // Starts a batch of fragments. A lane takes 8 adjacent elements of K, which permutes A and B alike.
    __device__ void multiply_rest(int first) {
      CUTE_UNROLL
      for (Fragment& sums : batch_) sums = {};
      CUTE_NO_UNROLL
      for (int start = 16; start < x_.depth; start += 32) {
        const int k = start + 4 * fragment_column(), offset = first % kWidth * 8 + fragment_row();
        const uint4 upper = read_a<uint4>(first / kWidth, 0, k), lower = read_a<uint4>(first / kWidth, 1, k);
        const uint32_t a[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
        CUTE_UNROLL
        for (int i = 0; i < cute::min(kBatch, kWidth - first % kWidth); ++i) {
          const bool wanted = k < x_.depth && offset + 8 * i < strip_.columns - strip_.column;
          const uint4 b = load<uint4>(column_of_b(offset + 8 * i) + k, wanted);
          sm80::multiply_add<Element>(batch_[i].values, a, &b.x);
          sm80::multiply_add<Element>(batch_[i].values, a + 4, &b.z);
        }
      }
    }

    // What has not been loaded, as far as an adapter's K goes.
    __device__ void prefetch() const {
      if (kHoldsAll && x_.depth <= 16) return;
      const int columns = ::min(Strip::kColumns, strip_.columns - strip_.column);
      const int lines = turned() ? x_.depth : columns, length = turned() ? columns : ::min(x_.depth, 512);
      CUTE_NO_UNROLL
      for (int line = lane_index(); line < lines; line += 32) {
        const Element* start = column_of_b(0) + line * (turned() ? x_.b_k_stride : x_.b_stride);
        CUTE_NO_UNROLL
        for (int at = 0; at < length; at += 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(start + at));
      }
    }

    const Addend& x_;
    const Strip& strip_;
    uint32_t a_[Strip::kMmaM][4], b_[kHeld][2];
    Fragment batch_[kBatch];
  };
};

}  // namespace codegen
