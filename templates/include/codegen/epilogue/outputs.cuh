// The ports of the outputs that have an element for each of the product's.
#pragma once

#include <codegen/store.cuh>

namespace codegen {

// y[m, n], in boxes that are Columns wide.
template <class Element, int Columns>
struct Stored {
  static constexpr bool kNeedsStrips = false;
  Output<Element> output;

  __device__ const void* tensor_map() const { return output.mapped ? output.map : nullptr; }

  template <class Strip>
  struct Reader {
    static constexpr int kColumns = Strip::kFragments == 1 ? 8 : Columns;
    static_assert(Strip::kColumns % kColumns == 0, "boxes must divide the strip");

    const Output<Element>& output;
    const Strip& strip;
    Box<Element, kColumns> box;

    __device__ Reader(const Stored& y, const Strip& strip) : output(y.output), strip(strip) {}
    __device__ Fragment operator()(int) const { return {}; }

    template <class Store>
    __device__ void take(int fragment, const Fragment& values, Store& store) {
      if (!box.put(fragment, strip.cleared ? Fragment{} : values)) return;
      store.write(output, box, strip, strip.first_row(fragment), strip.first_column(fragment) + 8 - kColumns);
    }
  };
};

// In place of the main output, for a program that has none.
struct NotStored {
  __device__ const void* tensor_map() const { return nullptr; }

  template <class Strip>
  struct Reader {
    __device__ Reader(const NotStored&, const Strip&) {}

    template <class Store>
    __device__ void take(int, const Fragment&, Store&) {}
  };
};

}  // namespace codegen
