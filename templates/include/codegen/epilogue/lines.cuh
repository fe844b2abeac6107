// The port of an output whose rows come in lines with a gap after each, as a phase's pixels lie in a whole image.
#pragma once

#include <codegen/epilogue/outputs.cuh>

namespace codegen {

template <class Element, int Columns>
struct StoredByLines : Stored<Element, Columns> {
  int width, gap;  // in rows

  // To a store it is a group's strip, whose rows have an order of their own if there are gaps.
  template <class Strip>
  struct Spread : Strip {
    static constexpr bool kGrouped = true;
    int width, order;

    __device__ int output_row(int row) const { return row + unsigned(row) / width * order; }
  };

  template <class Strip>
  struct Reader : Stored<Element, Columns>::template Reader<Strip> {
    using Plain = typename Stored<Element, Columns>::template Reader<Strip>;
    const StoredByLines& y;

    __device__ Reader(const StoredByLines& y, const Strip& strip) : Plain(y, strip), y(y) {}

    template <class Store>
    __device__ void take(int fragment, const Fragment& values, Store& store) {
      Plain::take(fragment, values, store, Spread<Strip>{this->strip, y.width, y.gap});
    }
  };
};

}  // namespace codegen
