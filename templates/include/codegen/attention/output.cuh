// Writes a warp's rows of a finished piece. Rows may belong to different heads, and a sequence may end anywhere in a
// tile, so these are ordinary stores and need no shared memory.
//
// The parts of a tile that was cut go to scratch, and count themselves in. The last to arrive merges them, always in
// the same order. Where there are many that all run at once, they wait a while for each other, and each merges a share.
#pragma once

#include <codegen/any_type.cuh>
#include <codegen/arrivals.cuh>
#include <codegen/attention/rows.cuh>
#include <codegen/attention/scheduler.hpp>
#include <codegen/attention/softmax.cuh>

namespace codegen::attention {

template <class Element>
struct RowArray {
  Element* data;
  int64_t batch_stride, head_stride, query_stride;

  __device__ Element* at(const Piece& piece, Row row) const {
    const int query = piece.q.begin + piece.query + row.query;
    return data + piece.batch * batch_stride + (piece.head + row.head) * head_stride + query * query_stride;
  }
};

struct Partials {
  uint64_t* counters;  // [slot of a tile's first part][warp]
  float* values;       // [slot][row][column], normalized
  float* log2_sums;    // [slot][row]
  int rows;            // of a slot
};

// One more logit for each head, which has no value. They may be absent.
struct Sinks {
  const void* data;
  AnyType type;
  int64_t stride;
};

// A thread has Registers registers, which bounds the loads in flight.
template <class Element, int Columns, int Warps, int Registers>
struct Output {
  RowArray<Element> values;  // rows start on 16 bytes
  RowArray<float> log_sums;  // may be absent
  Partials partials;
  Packing packing;
  Sinks sinks;

  // For the next Columns of the same rows. Their partial results follow these, which take `slots`.
  __device__ Output beside(int slots) const {
    Output next = *this;
    next.values.data += Columns;
    next.log_sums.data = nullptr;
    next.partials.counters += slots * Warps;
    next.partials.values += slots * partials.rows * Columns;
    next.partials.log2_sums += slots * partials.rows;
    return next;
  }

  // A tile's first part has its sinks. Each lane reads one row's.
  template <class Rows, class Softmax>
  __device__ void start(const Piece& piece, Rows rows, Softmax& softmax) const {
    if (!sinks.data) return;
    CUTE_UNROLL
    for (int slice = 0; slice < Rows::kMmaM; ++slice) {
      const int head = piece.head + packing(rows.first + slice * Rows::kMmaStride + lane_index() % 16).head;
      const float sink = piece.part == 0 ? kLog2E * sinks.type.read(sinks.data, head * sinks.stride) : minus_infinity();
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half)
        softmax.start_with(2 * slice + half, __shfl_sync(~0u, sink, 8 * half + fragment_row()));
    }
  }

  // Before the mainloop, so that the last part's way to the merge is short.
  template <class Rows>
  __device__ void prepare(const Piece& piece, Rows rows) const {
    if (!is_shared(piece, rows)) return;
    const Arrivals counter = arrivals(piece, rows);
    counter.open(counter.peek(), piece.parts);
  }

  template <class Rows, class Sums, class Softmax>
  __device__ void write(const Piece& piece, Rows rows, Sums& sums, const Softmax& softmax, float scale,
                        bool one_wave = false) const {
    Total totals[Rows::kPerThread];
    CUTE_UNROLL
    for (int r = 0; r < Rows::kPerThread; ++r) {
      totals[r] = softmax.total(r);
      const float normalizer = scale * totals[r].normalizer();
      sums.change_row(r, [&](float x, int) { return x * normalizer; });
    }
    if (uniform(piece.parts) == 1) return write_whole(piece, rows, sums, totals);
    CUTE_UNROLL
    for (int r = 0; r < Rows::kPerThread; ++r) {
      if (rows.of_thread(r) < live_rows(piece)) write_partial(piece, rows.of_thread(r), sums, r, totals[r]);
    }
    if (!is_shared(piece, rows)) return;
    const int parts = uniform(piece.parts);
    const bool shares = one_wave && parts >= kMany;
    const Arrivals counter = arrivals(piece, rows);
    const Duty duty = shares                                              ? counter.join(parts, true, false)
                      : counter.arrive(parts, false).count() == parts - 1 ? Duty::kAll
                                                                          : Duty::kNothing;
    if (duty == Duty::kNothing) return;
    CUTE_NO_UNROLL
    for (int slice = 0; slice < Rows::kMmaM; ++slice) {
      const int first_row = rows.first + slice * Rows::kMmaStride;
      if (shares) {
        merge_share(piece, first_row, duty == Duty::kAll ? 0 : uniform(piece.part), duty == Duty::kAll ? 1 : parts);
      } else {
        merge(piece, first_row);
      }
    }
  }

 private:
  static constexpr int kVectors = Columns / 4;  // of a row
  static constexpr int kMany = 8;               // parts, as the host's cost model knows

  __device__ int live_rows(const Piece& piece) const { return piece.queries * packing.pack; }

  template <class Rows>
  __device__ bool is_shared(const Piece& piece, Rows rows) const {
    return uniform(piece.parts > 1 && rows.first < live_rows(piece));
  }

  template <class Rows>
  __device__ Arrivals arrivals(const Piece& piece, Rows rows) const {
    return Arrivals(partials.counters + piece.slot * Warps + rows.first / 16);
  }

  // Each row is a long chain of short steps. No branch comes between them, so that they overlap.
  template <class Rows, class Sums>
  __device__ void write_whole(const Piece& piece, Rows rows, Sums& sums,
                              const Total (&totals)[Rows::kPerThread]) const {
    const int live = live_rows(piece);
    Element* targets[Rows::kPerThread];
    CUTE_UNROLL
    for (int r = 0; r < Rows::kPerThread; ++r) targets[r] = values.at(piece, packing(rows.of_thread(r)));
    CUTE_UNROLL
    for (int r = 0; r < Rows::kPerThread; ++r)
      store_row(targets[r], rows.of_thread(r) < live, Columns, sums, r, [](float x) { return x; });
    if (!log_sums.data) return;
    CUTE_UNROLL
    for (int r = 0; r < Rows::kPerThread; ++r) {
      if (rows.of_thread(r) < live && fragment_column() == 0)
        *log_sums.at(piece, packing(rows.of_thread(r))) = kLn2 * totals[r].log2_sum();
    }
  }

  template <class Sums>
  __device__ void write_partial(const Piece& piece, int row, Sums& sums, int r, Total total) const {
    const int index = (piece.slot + piece.part) * partials.rows + row;
    auto* target = reinterpret_cast<float2*>(partials.values + index * Columns + fragment_column());
    CUTE_UNROLL
    for (int i = 0; i < Columns / 8; ++i) __stcg(target + 4 * i, {sums(r, 2 * i), sums(r, 2 * i + 1)});
    if (fragment_column() == 0) __stcg(partials.log2_sums + index, total.log2_sum());
  }

  // The lanes share out the slice's live rows, four columns each, so a few rows of many parts take few trips to L2.
  __device__ void merge(const Piece& piece, int first_row) const {
    constexpr int kHeld = 4, kParts = Registers >= 200 ? 6 : 3;
    const int count = ::min(16, uniform(live_rows(piece)) - first_row) * kVectors, parts = uniform(piece.parts);
    CUTE_NO_UNROLL
    for (int first = 0; first < count; first += 32 * kHeld) {
      int vectors[kHeld];  // counted from the slot's start
      Total totals[kHeld];
      float4 sums[kHeld] = {};
      CUTE_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        vectors[i] = first_row * kVectors + ::min(first + 32 * i + lane_index(), count - 1);
        totals[i] = {minus_infinity(), 0.0f};
      }
      CUTE_NO_UNROLL
      for (int part = 0; part < parts; part += kParts) {
        float4 terms[kHeld][kParts];
        float exponents[kHeld][kParts];
        CUTE_UNROLL
        for (int n = 0; n < kHeld * kParts; ++n) {
          const int i = n % kHeld, p = n / kHeld;
          load(piece.slot + ::min(part + p, parts - 1), vectors[i], exponents[i][p], terms[i][p]);
        }
        CUTE_UNROLL
        for (int n = 0; n < kHeld * kParts; ++n) {
          const int i = n % kHeld, p = n / kHeld;
          if (part + p < parts) add(totals[i], sums[i], {exponents[i][p], 1.0f}, terms[i][p]);
        }
      }
      CUTE_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        if (first + 32 * i + lane_index() < count) write_vector(piece, vectors[i], sums[i], totals[i]);
      }
    }
  }

  // A share is every so many runs of 8 vectors. A quarter of the warp takes every fourth part of a run.
  __device__ void merge_share(const Piece& piece, int first_row, int share, int shares) const {
    constexpr int kParts = 8;
    const int count = ::min(16, uniform(live_rows(piece)) - first_row) * kVectors, parts = uniform(piece.parts);
    CUTE_NO_UNROLL
    for (int first = 8 * share; first < count; first += 8 * shares) {
      const int vector = first_row * kVectors + ::min(first + lane_index() % 8, count - 1);
      Total total{minus_infinity(), 0.0f};
      float4 sum{};
      CUTE_NO_UNROLL
      for (int base = 0; base < parts; base += 4 * kParts) {
        const int part = base + lane_index() / 8;
        float4 terms[kParts];
        float exponents[kParts];
        CUTE_UNROLL
        for (int p = 0; p < kParts; ++p)
          load(piece.slot + ::min(part + 4 * p, parts - 1), vector, exponents[p], terms[p]);
        CUTE_UNROLL
        for (int p = 0; p < kParts; ++p) {
          if (part + 4 * p < parts) add(total, sum, {exponents[p], 1.0f}, terms[p]);
        }
      }
      CUTE_UNROLL
      for (int distance = 8; distance < 32; distance *= 2) {
        const auto other = [&](float x) { return __shfl_down_sync(~0u, x, distance); };
        add(total, sum, {other(total.peak), other(total.sum)},
            {other(sum.x), other(sum.y), other(sum.z), other(sum.w)});
      }
      if (lane_index() < 8 && first + lane_index() < count) write_vector(piece, vector, sum, total);
    }
  }

  __device__ void load(int slot, unsigned vector, float& exponent, float4& term) const {
    term = __ldcg(reinterpret_cast<const float4*>(partials.values) + slot * partials.rows * kVectors + vector);
    exponent = __ldcg(partials.log2_sums + slot * partials.rows + vector / kVectors);
  }

  static __device__ void add(Total& total, float4& sum, Total other, float4 term) {
    const float peak = fmaxf(total.peak, other.peak), offset = offset_for(peak);
    const float kept = power2(total.peak - offset), weight = power2(other.peak - offset);
    total = {peak, kept * total.sum + weight * other.sum};
    sum = {kept * sum.x + weight * term.x, kept * sum.y + weight * term.y, kept * sum.z + weight * term.z,
           kept * sum.w + weight * term.w};
  }

  __device__ void write_vector(const Piece& piece, unsigned vector, float4 sum, Total total) const {
    const Row row = packing(vector / kVectors);
    const int column = vector % kVectors * 4;
    const float scale = total.normalizer();
    __stwb(reinterpret_cast<uint2*>(values.at(piece, row) + column),
           {narrow_pair<Element>(scale * sum.x, scale * sum.y), narrow_pair<Element>(scale * sum.z, scale * sum.w)});
    if (log_sums.data && column == 0) *log_sums.at(piece, row) = kLn2 * total.log2_sum();
  }
};

}  // namespace codegen::attention
