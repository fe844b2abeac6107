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

    __device__ Reader(const Scattered& port, const Strip& strip) : port(port), strip(strip) {}

    __device__ void prepare(int step) {
      if (step > 0) return;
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
      const bool in_vectors = Vectors && port.aligned;
      int64_t offset = 0;
      const bool inside =
          in_vectors && port.y.template add_column<true>({strip.batch, 0, column + vector_column()}, offset) &
                            (column + vector_column() < strip.columns) & (lane_index() < 16 * kAcross);
      if (in_vectors && !__any_sync(~0u, inside)) return;
      store.stage(box, [&](char* buffer) {
        Element* own = rows[fragment / Strip::kMmaN];
        in_vectors ? write_vectors(buffer, own, offset, inside)
                   : write_elements(buffer, own, strip.first_row(fragment), column);
      });
    }

   private:
    static constexpr int kAcross = Box::kRowBytes / 16;

    static __device__ int vector_column() { return lane_index() % kAcross * (16 / sizeof(Element)); }

    static __device__ Element* row_of_lane(Element* own, int lane) {
      return reinterpret_cast<Element*>(__shfl_sync(~0u, reinterpret_cast<uint64_t>(own), lane));
    }

    static __device__ void write_vectors(char* buffer, Element* own, int64_t offset, bool inside) {
#pragma unroll 2
      for (int first = 0; first < 16 * kAcross; first += 32) {
        const int y = (first + lane_index()) / kAcross;
        Element* row = row_of_lane(own, y);
        const uint4 vector = Box::template at<uint4>(buffer, y % 16, vector_column());
        if (inside && row) __stwb(reinterpret_cast<uint4*>(row + offset), vector);
      }
    }

    __device__ void write_elements(char* buffer, Element* own, int first_row, int column) const {
      CUTE_NO_UNROLL
      for (int first = 0; first < 16 * Columns; first += 32) {
        const unsigned y = unsigned(first + lane_index()) / Columns, x = unsigned(first + lane_index()) % Columns;
        const Position at = position_in(strip, first_row + y, ::min(column + int(x), strip.columns - 1));
        Element* target = port.y.locate(row_of_lane(own, y), at);
        if (target && column + int(x) < strip.columns) *target = Box::template at<Element>(buffer, y, x);
      }
    }
  };
};

template <int Columns, bool Vectors, class Indexed>
__device__ Scattered<Indexed, Columns, Vectors> scatter(const Indexed& y, int aligned) {
  return {y, aligned};
}

}  // namespace codegen
