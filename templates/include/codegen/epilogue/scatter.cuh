// The port of an output with a computed index. It skips every element whose index is out of range.
#pragma once

#include <codegen/epilogue/indices.cuh>
#include <codegen/store.cuh>

namespace codegen {

// With Vectors, the index takes each 16 bytes of a row to 16 adjacent ones, as cache[slot[m], n - 4096] does.
template <class Indexed, int Columns, bool Vectors>
struct Scattered {
  using Element = typename Indexed::Element;
  static constexpr bool kNeedsStrips = true;

  Indexed y;
  int aligned;  // those 16 bytes start on 16, and are all in range or all out of it

  template <class Strip>
  struct Reader {
    using Box = codegen::Box<Element, Columns>;

    const Scattered& port;
    const Strip& strip;
    Element* rows[Strip::kMmaM];  // a lane has one row of each slice, or null if that is skipped
    Box box;

    __device__ Reader(const Scattered& port, const Strip& strip) : port(port), strip(strip) {
      CUTE_UNROLL
      for (int slice = 0; slice < Strip::kMmaM; ++slice) {
        const int row = strip.first_row(slice * Strip::kMmaN) + lane_index() % 16;
        rows[slice] = row < strip.rows && !strip.cleared ? port.y.row_start(position_in(strip, row, 0)) : nullptr;
      }
    }

    __device__ Fragment operator()(int) const { return {}; }

    template <class Store>
    __device__ void take(int fragment, const Fragment& values, Store& store) {
      if (!box.put(fragment, values)) return;
      const int column = strip.first_column(fragment) + 8 - Columns;
      if (Vectors && port.aligned) {
        write_vectors(rows[fragment / Strip::kMmaN], column, store);
      } else {
        write_elements(rows[fragment / Strip::kMmaN], strip.first_row(fragment), column, store);
      }
    }

   private:
    static __device__ Element* row_of_lane(Element* own, int lane) {
      return reinterpret_cast<Element*>(__shfl_sync(~0u, reinterpret_cast<uint64_t>(own), lane));
    }

    template <class Store>
    __device__ void write_vectors(Element* own, int column, Store& store) const {
      constexpr int kAcross = Box::kRowBytes / 16;
      const int x = lane_index() % kAcross * (16 / sizeof(Element));
      int64_t offset = 0;
      const bool inside = port.y.template add_column<true>({strip.batch, 0, column + x}, offset) &
                          (column + x < strip.columns) & (lane_index() < 16 * kAcross);
      if (!__any_sync(~0u, inside)) return;
      store.stage(box, [&](char* buffer) {
        CUTE_UNROLL
        for (int first = 0; first < 16 * kAcross; first += 32) {
          const int y = (first + lane_index()) / kAcross;
          Element* row = row_of_lane(own, y);
          if (inside && row) *reinterpret_cast<uint4*>(row + offset) = Box::template at<uint4>(buffer, y, x);
        }
      });
    }

    template <class Store>
    __device__ void write_elements(Element* own, int first_row, int column, Store& store) const {
      store.stage(box, [&](char* buffer) {
        CUTE_NO_UNROLL
        for (int first = 0; first < 16 * Columns; first += 32) {
          const int y = (first + lane_index()) / Columns, x = (first + lane_index()) % Columns;
          const Position at = position_in(strip, first_row + y, ::min(column + x, strip.columns - 1));
          Element* target = port.y.locate(row_of_lane(own, y), at);
          if (target && column + x < strip.columns) *target = Box::template at<Element>(buffer, y, x);
        }
      });
    }
  };
};

template <int Columns, bool Vectors, class Indexed>
__device__ Scattered<Indexed, Columns, Vectors> scatter(const Indexed& y, int aligned) {
  return {y, aligned};
}

}  // namespace codegen
