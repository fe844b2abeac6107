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
    const int along = fragment % kFragments;
    if (along == 0) halves_[0] = halves_[1] = {};
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const bool counts = strip.holds_column(fragment, i % 2);
      if constexpr (Reducer::kTakesBatches) {
        batches_[i / 2][along % kBatch * 2 + i % 2] = counts ? values.values[i].term : Reducer::identity();
        if (along % kBatch == kBatch - 1 && i % 2) halves_[i / 2].add(batches_[i / 2]);
      } else if (counts) {
        halves_[i / 2].add({values.values[i].term});
      }
    }
    return along == kFragments - 1;
  }

  __device__ float result(int half) const { return reducers::across_lanes<Reducer, kLanes>(halves_[half].result()); }

 private:
  static constexpr int kBatch = cute::gcd(kFragments, 4);  // fragments

  typename Reducer::Running halves_[2];
  float batches_[2][2 * kBatch];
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

// The strips that lie side by side along the same rows. Each writes a row's result for each of its runs of columns to
// scratch and counts itself in, and the last to arrive reduces them in their order. Nobody waits.
struct RowSharers {
  uint64_t* counters;           // by a strip's first row
  int count, strips;            // the first is of the runs
  int64_t pitch;                // in scratch, from one run's results to the next's
  int batch_rows, batch_count;  // what each batch adds to a row's number, or to a run's place

  template <class Strip>
  __device__ Arrivals arrivals(const Strip& strip) const {
    return Arrivals(counters + row_number(strip, strip.row) / (Strip::kGrouped ? 1 : 16));
  }

  template <class Strip>
  __device__ uint64_t row_number(const Strip& strip, int row) const {
    return uint64_t(strip.output_batch()) * batch_rows + unsigned(row);
  }

  template <int Run, class Strip>
  __device__ int place(const Strip& strip, int fragment) const {
    return strip.output_batch() * batch_count + unsigned(strip.first_column(fragment)) / Run;
  }
};

// y[m]. The First such port of a program counts the strip in for them all. With Partial, a later kernel reduces the
// rows in their turn, so those of no group give the identity and not 0.
template <class Reducer, class Element, int Run, bool First, bool Partial = false>
struct RowTotals {
  static constexpr bool kNeedsStrips = true, kSharesRows = true;
  Totals<Element> y;
  float* partials;
  RowSharers sharers;

  template <class Strip>
  struct Reader {
    const RowTotals& port;
    const Strip& strip;
    RowRuns<Reducer, Run> runs;
    Arrivals::State seen;

    __device__ Reader(const RowTotals& port, const Strip& strip) : port(port), strip(strip) {
      if (First && port.sharers.count > 1 && !strip.outside()) seen = port.sharers.arrivals(strip).peek();
    }

    __device__ Quad<Exchange> operator()(int) const { return {}; }

    template <class Store>
    __device__ void take(int fragment, const Quad<Exchange>& values, Store&) {
      if (First && fragment == 0 && port.sharers.count > 1)
        port.sharers.arrivals(strip).open(seen, port.sharers.strips);
      if (!runs.add(strip, fragment, values)) return;
      const float upper = runs.result(0), lower = runs.result(1), own = lane_index() % 2 ? lower : upper;
      const int row = strip.lane_row(fragment, lane_index() % 2);
      const int first = fragment + 1 - Run / 8;
      if (lane_index() % 4 >= 2 || row >= strip.rows) return;
      if (Run < Strip::kColumns && strip.first_column(first) >= strip.columns) return;
      if (port.sharers.count == 1) return port.write(strip, row, own);
      __stcg(port.partials_of(strip, row) + port.sharers.template place<Run>(strip, first) * port.sharers.pitch, own);
    }
  };

  // For the last strip to arrive.
  template <class Strip>
  __device__ void reduce_rows(const Strip& strip) const {
    CUTE_NO_UNROLL
    for (int slice = 0; slice < Strip::kMmaM; ++slice) {
      const int row = strip.row + slice * Strip::kMmaStride + lane_index() / 2;
      const float total =
          reducers::across_lanes<Reducer, 2>(reduce_half(partials_of(strip, ::min(row, strip.rows - 1))));
      if (lane_index() % 2 == 0 && row < strip.rows) write(strip, row, total);
    }
  }

  template <class Strip>
  __device__ float* partials_of(const Strip& strip, int row) const {
    return partials + sharers.row_number(strip, row);
  }

  // Two lanes share a row, and take its results in turn.
  __device__ float reduce_half(const float* results) const {
    constexpr int kLoads = 32;  // in flight
    const int own = lane_index() % 2;
    results += own * sharers.pitch;
    typename Reducer::Running running;
    CUTE_NO_UNROLL
    for (int left = sharers.count - own; left + own > 0; left -= 2 * kLoads) {
      float terms[kLoads];
      CUTE_UNROLL
      for (int i = 0; i < kLoads; ++i, results += 2 * sharers.pitch) {
        terms[i] = 2 * i < left ? __ldcg(results) : Reducer::identity();
      }
      running.add(terms);
    }
    return running.result();
  }

  template <class Strip>
  __device__ void write(const Strip& strip, int row, float total) const {
    *y.of_row(strip, row) = Element(!strip.cleared ? total : Partial ? Reducer::identity() : 0.0f);
  }
};

}  // namespace codegen
