// The ports of a reduction into [n]. They leave rows of partial results in scratch, and `total.cuh` reduces those. Rows
// beyond the output never count.
#pragma once

#include <codegen/epilogue/program.cuh>
#include <codegen/reducers.cuh>

namespace codegen {

struct ColumnPartials {
  float* data;
  int64_t stride, batch_stride;
};

// Each strip has a row of partial results, except where the host knows that one warp takes strips that are `period`
// rows apart. Those share a row, up to row `end` of the output, so that there is little to reduce afterwards.
struct Carrying {
  int period, end;
};

template <class Reducer>
struct ColumnTotals {
  static constexpr bool kNeedsStrips = true;
  ColumnPartials partials;
  Carrying carrying;

  template <class Strip>
  struct Reader {
    static constexpr int kHeld = (Strip::kColumns + 31) / 32;

    const Strip& strip;
    float* own;         // a lane has one column of each 32
    float held[kHeld];  // its results
    float pending[8];   // the lane's two columns of each of four fragments

    __device__ Reader(const ColumnTotals& port, const Strip& strip) : strip(strip) {
      const auto [period, end] = port.carrying;
      const int row = strip.row < end ? unsigned(strip.row) % period : strip.row - end + period;
      own = port.partials.data + strip.batch * port.partials.batch_stride +
            Strip::number_at(row) * port.partials.stride + strip.column + lane_column();
      const bool continues = strip.row >= period && strip.row < end && !strip.outside();
      CUTE_UNROLL
      for (int i = 0; i < kHeld; ++i) held[i] = continues && holds(i) ? own[32 * i] : Reducer::identity();
    }

    __device__ Quad<Exchange> operator()(int) const { return {}; }

    template <class Store>
    __device__ void take(int fragment, const Quad<Exchange>& values, Store&) {
      const int along = fragment % Strip::kMmaN;
      CUTE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float upper = values.values[i].term, both = Reducer::combine(upper, values.values[2 + i].term);
        pending[along % 4 * 2 + i] = strip.lane_row(fragment, 1) < strip.rows ? both : upper;
      }
      if (along % 4 < 3 && along + 1 < Strip::kMmaN) return;
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) pending[i] = i / 2 > along % 4 ? Reducer::identity() : pending[i];
      if (strip.first_row(fragment) + 8 > strip.rows) clear_rows_outside(fragment);
      held[along / 4] = Reducer::combine(held[along / 4], down_lanes());
      if (fragment / Strip::kMmaN == Strip::kMmaM - 1 && holds(along / 4)) own[along / 4 * 32] = held[along / 4];
    }

   private:
    static __device__ int lane_column() { return fragment_row() / 2 * 8 + fragment_column() + fragment_row() % 2; }

    __device__ bool holds(int i) const {
      return 32 * i + lane_column() < ::min(Strip::kColumns, strip.columns - strip.column);
    }

    // This is rare, and the empty statement keeps it a branch.
    __device__ void clear_rows_outside(int fragment) {
      asm volatile("");
      CUTE_UNROLL
      for (float& x : pending) x = strip.lane_row(fragment, 0) < strip.rows ? x : Reducer::identity();
    }

    // Eight lanes have the same eight columns. At each step a lane gives away half of those that it has left.
    __device__ float down_lanes() {
      CUTE_UNROLL
      for (int step = 0; step < 3; ++step) {
        const int left = 4 >> step;
        const bool upper = fragment_row() & left;
        CUTE_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (i >= left) continue;
          const float kept = upper ? pending[left + i] : pending[i], given = upper ? pending[i] : pending[left + i];
          pending[i] = Reducer::combine(kept, __shfl_xor_sync(~0u, given, 4 * left));
        }
      }
      return pending[0];
    }
  };
};

// For a grouped product. Which rows share a strip there can change from run to run, so every term goes to scratch.
template <class Reducer>
struct ColumnTerms {
  static constexpr bool kNeedsStrips = true;
  ColumnPartials partials;  // whose rows are padded to whole fragments

  template <class Strip>
  struct Reader {
    const ColumnPartials& partials;
    const Strip& strip;

    __device__ Reader(const ColumnTerms& port, const Strip& strip) : partials(port.partials), strip(strip) {}
    __device__ Quad<Exchange> operator()(int) const { return {}; }

    template <class Store>
    __device__ void take(int fragment, const Quad<Exchange>& values, Store&) const {
      const auto term = [&](int i) { return strip.cleared ? Reducer::identity() : values.values[i].term; };
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = strip.lane_row(fragment, half), column = strip.first_column(fragment) + fragment_column();
        if (row >= strip.rows || column >= strip.columns) continue;
        float* pair = partials.data + strip.output_row(row) * partials.stride + column;
        *reinterpret_cast<float2*>(pair) = {term(2 * half), term(2 * half + 1)};
      }
    }
  };
};

}  // namespace codegen
