// The ports of the reductions along rows: into [m, n // G], and into [m]. Columns beyond the output never count.
#pragma once

#include <codegen/arrivals.cuh>
#include <codegen/epilogue/program.cuh>
#include <codegen/reducers.cuh>

namespace codegen {

template <class Element>
struct Totals {
  Element* data;
  int64_t stride, batch_stride, block_stride;

  template <class Strip>
  __device__ Element* of_row(const Strip& strip, int row) const {
    return data + strip.output_batch() * batch_stride + strip.output_row(row) * stride;
  }
};

// Reduces a lane's two rows over runs of Columns.
template <class Reducer, int Columns>
class RowRuns {
 public:
  static constexpr int kFragments = (Columns + 7) / 8, kLanes = Columns < 8 ? Columns / 2 : 4;

  // Returns whether this fragment has ended a run.
  template <class Strip>
  __device__ bool add(const Strip& strip, int fragment, const Quad<Exchange>& values) {
    if (fragment % kFragments == 0) halves_[0] = halves_[1] = {};
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (strip.holds_column(fragment, i % 2)) halves_[i / 2].add(values.values[i].term);
    }
    return fragment % kFragments == kFragments - 1;
  }

  __device__ float result(int half) const { return reducers::across_lanes<Reducer, kLanes>(halves_[half].result()); }

 private:
  typename Reducer::Running halves_[2];
};

// y[m, n // G]. A strip holds whole blocks. What is read back is what was stored, after rounding.
template <class Reducer, class Element, int G>
struct BlockTotals {
  static constexpr bool kNeedsStrips = true;
  Totals<Element> y;

  template <class Strip>
  struct Reader {
    using Runs = RowRuns<Reducer, G>;

    const Totals<Element>& y;
    const Strip& strip;
    Runs runs;
    float totals[Strip::kMmaN / Runs::kFragments][2];  // of one slice

    __device__ Reader(const BlockTotals& port, const Strip& strip) : y(port.y), strip(strip) {}

    __device__ Quad<Exchange> operator()(int fragment) const {
      const auto& own = totals[fragment % Strip::kMmaN / Runs::kFragments];
      return {{{own[0]}, {own[0]}, {own[1]}, {own[1]}}};
    }

    template <class Store>
    __device__ void take(int fragment, const Quad<Exchange>& values, Store&) {
      if (!runs.add(strip, fragment, values)) return;
      const int first = fragment + 1 - Runs::kFragments;
      const unsigned block = unsigned(strip.first_column(first) + fragment_column()) / G;
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Element total(runs.result(half));
        totals[fragment % Strip::kMmaN / Runs::kFragments][half] = float(total);
        const int row = strip.lane_row(fragment, half);
        if (lane_index() % Runs::kLanes == 0 && row < strip.rows && strip.holds_column(first, 0)) {
          y.of_row(strip, row)[block * y.block_stride] = strip.cleared ? Element(0.0f) : total;
        }
      }
    }
  };
};

// The strips that lie side by side along the same rows. Each writes its own result for a row to scratch and counts
// itself in, and the last to arrive reduces them in their order. Nobody waits.
struct RowSharers {
  uint64_t* counters;           // by a strip's first row
  int count, pitch;             // the pitch is that of a row's results in scratch, and is a multiple of 4
  int batch_rows, batch_count;  // what each batch adds to a row's number, or to a strip's place among the sharers

  template <class Strip>
  __device__ Arrivals arrivals(const Strip& strip) const {
    return Arrivals(counters + row_number(strip, strip.row) / (Strip::kGrouped ? 1 : 16));
  }

  template <class Strip>
  __device__ uint64_t row_number(const Strip& strip, int row) const {
    return uint64_t(strip.output_batch()) * batch_rows + unsigned(row);
  }

  template <class Strip>
  __device__ int place(const Strip& strip) const {
    return strip.output_batch() * batch_count + unsigned(strip.column) / Strip::kColumns;
  }
};

// y[m]. The First such port of a program counts the strip in for them all. With Partial, a later kernel reduces the
// rows in their turn, so those of no group give the identity and not 0.
template <class Reducer, class Element, bool First, bool Partial = false>
struct RowTotals {
  static constexpr bool kNeedsStrips = true;
  Totals<Element> y;
  float* partials;
  RowSharers sharers;

  template <class Strip>
  struct Reader {
    const RowTotals& port;
    const Strip& strip;
    RowRuns<Reducer, Strip::kColumns> runs;
    Arrivals::State seen;

    __device__ Reader(const RowTotals& port, const Strip& strip) : port(port), strip(strip) {
      if (First && port.sharers.count > 1 && !strip.outside()) seen = port.sharers.arrivals(strip).peek();
    }

    __device__ Quad<Exchange> operator()(int) const { return {}; }

    template <class Store>
    __device__ void take(int fragment, const Quad<Exchange>& values, Store&) {
      if (First && fragment == 0 && port.sharers.count > 1) port.sharers.arrivals(strip).open(seen, port.sharers.count);
      if (!runs.add(strip, fragment, values)) return;
      const float upper = runs.result(0), lower = runs.result(1), own = lane_index() % 2 ? lower : upper;
      const int row = strip.lane_row(fragment, lane_index() % 2);
      if (lane_index() % 4 >= 2 || row >= strip.rows) return;
      if (port.sharers.count == 1) return write(row, own);
      __stcg(partials_of(row) + port.sharers.place(strip), own);
    }

    __device__ void end_strip(bool& last) const {
      const int count = port.sharers.count;
      if (First && count > 1) last = port.sharers.arrivals(strip).arrive(count, false).count() == count - 1;
      if (!last) return;
      CUTE_NO_UNROLL
      for (int slice = 0; slice < Strip::kMmaM; ++slice) {
        const int row = strip.row + slice * Strip::kMmaStride + lane_index() / 2;
        const float total = reducers::across_lanes<Reducer, 2>(reduce_half(::min(row, strip.rows - 1)));
        if (lane_index() % 2 == 0 && row < strip.rows) write(row, total);
      }
    }

   private:
    __device__ float* partials_of(int row) const {
      return port.partials + port.sharers.row_number(strip, row) * port.sharers.pitch;
    }

    // Two lanes share a row, and take four results in turn.
    __device__ float reduce_half(int row) const {
      constexpr int kLoads = 8;  // in flight
      const int count = port.sharers.count - lane_index() % 2 * 4;
      const float4* results = reinterpret_cast<const float4*>(partials_of(row)) + lane_index() % 2;
      typename Reducer::Running running;
      CUTE_NO_UNROLL
      for (int first = 0; first < port.sharers.count; first += 8 * kLoads) {
        float4 loaded[kLoads];
        CUTE_UNROLL
        for (int i = 0; i < kLoads; ++i) loaded[i] = first + 8 * i < count ? __ldcg(results + first / 4 + 2 * i) : float4{};
        CUTE_UNROLL
        for (int i = 0; i < 4 * kLoads; ++i) {
          if (first + i / 4 * 8 + i % 4 < count) running.add(reinterpret_cast<const float*>(loaded)[i]);
        }
      }
      return running.result();
    }

    __device__ void write(int row, float total) const {
      *port.y.of_row(strip, row) = Element(!strip.cleared ? total : Partial ? Reducer::identity() : 0.0f);
    }
  };
};

}  // namespace codegen
