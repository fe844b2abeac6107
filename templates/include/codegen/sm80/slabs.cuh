// A tile of 16-bit elements in shared memory, and the product of its 16x16 blocks, for the loops that are our own.
#pragma once

#include <codegen/sm80/copy.cuh>
#include <codegen/strip.cuh>
#include <codegen/swizzle.cuh>

namespace codegen::sm80 {

using Block = uint32_t[4];  // a thread's share of 16x16 elements

// Adds the product of a 16x16 block and a 16x8 one to a fragment.
template <class Element>
__device__ void multiply_add(float* sums, const uint32_t* a, const uint32_t* b) {
  using Instruction = cute::conditional_t<cute::is_same_v<Element, half_t>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                          cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Instruction::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2], a[3], b[0], b[1], sums[0], sums[1], sums[2],
                   sums[3]);
}

struct SourceRow {
  const void* data;
  int elements;  // zeros follow them
};

template <int Rows, int Width>
class alignas(128) Slabs {
  static constexpr int kInner = Width % 64 == 0 ? 64 : Width % 32 == 0 ? 32 : 16, kRowBytes = 2 * kInner;
  static_assert(Rows % 16 == 0 && Width % 16 == 0);

 public:
  __device__ void* at(unsigned row, unsigned column) {
    return &swizzled<char, kRowBytes>(slabs_[column / kInner], row, column % kInner * 2);
  }

  // `source(first, step)` gives the SourceRow for their sum. With Elements, every row has that many.
  template <int Threads, int Elements = 0, class Source>
  __device__ void fill(Source source) {
    constexpr int kAcross = kInner / 8, kDown = Threads / kAcross, kUnroll = Elements ? Rows : 1;
    const unsigned first = threadIdx.x / kAcross, column = threadIdx.x % kAcross * 8;
#pragma unroll kUnroll
    for (int step = 0; step < Rows; step += kDown) {
      if (Rows % kDown != 0 && first + step >= Rows) break;
      const SourceRow row = source(first, step);
      char* target = static_cast<char*>(kDown % 8 ? at(first + step, column) : at(first, column));
      target += kDown % 8 ? 0 : step * kRowBytes;  // the swizzle repeats every 8 rows
      CUTE_UNROLL
      for (int slab = 0; slab < Width / kInner; ++slab) {
        const char* vector = static_cast<const char*>(row.data) + 2 * column + slab * kRowBytes;
        if (Elements >= (slab + 1) * kInner) {
          copy_if(target + slab * sizeof(slabs_[0]), vector, true);
        } else {
          copy_rest(target + slab * sizeof(slabs_[0]), vector, 2 * (row.elements - slab * kInner - int(column)));
        }
      }
    }
  }

  // Reads 16x16 blocks. A lane's part of the address is the same for all of them, but for one exclusive or.
  template <bool Transposes>
  class Reader {
   public:
    __device__ Reader(Slabs& tile, int row, int half) : own_(cute::cast_smem_ptr_to_uint(tile.at(row, 8 * half))) {
      asm volatile("" : "+r"(own_));  // or the compiler keeps the address of every block, for the whole kernel
    }

    __device__ void operator()(int row, int column, Block& x) const {
      const uint32_t address = (own_ ^ column % kInner * 2) + (column / kInner * Rows + row) * kRowBytes;
      if constexpr (Transposes) {
        asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(address));
      } else {
        asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(address));
      }
    }

   private:
    uint32_t own_;
  };

  // As the instruction's first operand, from this row on.
  __device__ Reader<false> as_a(int first) { return {*this, first + lane_index() % 16, lane_index() / 16}; }

  // As two of its second. The sum runs along the tile's rows, or else down its columns.
  __device__ Reader<false> as_b(int first = 0) {
    return {*this, first + lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2};
  }
  __device__ Reader<true> as_b_down() { return {*this, lane_index() % 16, lane_index() / 16}; }

 private:
  char slabs_[Width / kInner][Rows * kRowBytes];
};

}  // namespace codegen::sm80
