// Copies of Q, K and V into shared memory. The whole block makes each call. Keys that are not live become zeros.
#pragma once

#include <codegen/attention/output.cuh>
#include <codegen/attention/widening.cuh>
#include <codegen/sm80/slabs.cuh>

namespace codegen::sm80 {

using attention::Pages;
using attention::Piece;

template <class Element>
struct HeadMatrix : attention::RowArray<const Element> {
  __device__ const Element* row(int matrix, int head, int index) const {
    return this->data + matrix * this->batch_stride + head * this->head_stride + index * this->query_stride;
  }
};

// Columns are padded to a multiple of 32.
template <class Element_, int Queries, int Columns>
struct RowPerQuery : Slabs<Queries, (Columns + 31) / 32 * 32> {
  using Element = Element_;
  static constexpr int kRows = Queries;

  template <int Threads>
  __device__ void load(const HeadMatrix<Element>& q, const attention::Packing& packing, const Piece& piece) {
    this->template fill<Threads>([&](int first, int step) {
      const attention::Row row = packing(first + step);
      return SourceRow{q.at(piece, row), row.query < piece.queries ? Columns : 0};
    });
  }
};

// Some keys of K, or of row-major V.
template <class Element, int Keys, int Columns, class Stored_ = Element>
struct RowPerKey : Slabs<Keys, (Columns + 31) / 32 * 32> {
  using Stored = Stored_;
  static constexpr int kKeys = Keys;

  // `start` is the sequence's first row, unless the cache is paged.
  template <int Threads>
  __device__ void load(const HeadMatrix<Stored>& x, const Stored* start, const Pages& pages, const Piece& piece,
                       int key) {
    const int begin = uniform(piece.live_begin()), end = uniform(piece.live_end());
    if (__builtin_expect(begin <= key && key + Keys <= end && !pages.table.data, true)) {
      return take<Threads, Columns>([&](int first, int step) {
        return SourceRow{start + (key + first) * x.query_stride + step * x.query_stride, Columns};
      });
    }
    take<Threads, 0>([&](int first, int step) {
      const int own = key + first + step;
      if (own < begin || own >= end) return SourceRow{x.data, 0};
      const int entry = pages.table.data ? unsigned(own) / pages.size : 0;
      const int matrix = pages.table.data ? pages.of(piece.batch)[entry] : piece.batch;
      return SourceRow{x.row(matrix, piece.kv_head, piece.k.begin + own - entry * pages.size),
                       !pages.table.data || pages.in_pool(matrix) ? Columns : 0};
    });
  }

  // Takes a key and a column.
  __device__ auto values() { return this->as_b_down(); }

 private:
  // fp8 goes through registers, so the thread waits for it here.
  template <int Threads, int Elements, class Source>
  __device__ void take(Source source) {
    if constexpr (sizeof(Stored) == 1) {
      constexpr int kAcross = (Columns + 31) / 32 * 4, kVectors = Keys * kAcross, kAtOnce = 4;
      CUTE_NO_UNROLL
      for (unsigned first = threadIdx.x; first < kVectors; first += kAtOnce * Threads) {
        uint2 bytes[kAtOnce];
        CUTE_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          const unsigned vector = ::min(first + i * Threads, kVectors - 1), along = vector % kAcross;
          const SourceRow row = source(vector / kAcross, 0);
          bytes[i] = 8 * along < row.elements ? static_cast<const uint2*>(row.data)[along] : uint2{};
        }
        CUTE_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          const unsigned vector = first + i * Threads;
          if (vector >= kVectors) break;
          *static_cast<uint4*>(this->at(vector / kAcross, vector % kAcross * 8)) =
              attention::widen<Element, Stored>(bytes[i]);
        }
      }
    } else {
      this->template fill<Threads, Elements>(source);
    }
  }
};

// Of column-major V, which is never paged or packed.
template <class Element, int Keys, int Columns>
struct ColumnPerKey : Slabs<(Columns + 31) / 32 * 32, Keys> {
  template <int Threads>
  __device__ void load(const HeadMatrix<Element>& x, const Element* start, const Pages&, const Piece& piece, int key) {
    const int keys = ::min(piece.live_end() - key, Keys), begin = uniform(piece.live_begin());
    this->template fill<Threads>([&](int first, int step) {
      return SourceRow{start + (first + step) * x.query_stride + key, first + step < Columns ? keys : 0};
    });
    if (__builtin_expect(begin <= key, true)) return;
    // A copy can leave out the end of a row, but not its start. One more group of copies only makes later waits longer.
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    CUTE_NO_UNROLL
    for (unsigned index = threadIdx.x; index < Columns * Keys; index += Threads) {
      if (index % Keys < begin - key) *static_cast<Element*>(this->at(index / Keys, index % Keys)) = Element{};
    }
  }

  __device__ auto values() {
    return [read = this->as_b()](int key, int column, Block& block) { read(column, key, block); };
  }
};

}  // namespace codegen::sm80
