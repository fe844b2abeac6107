// The ports of the outputs that have an element for each of the product's.
#pragma once

#include <codegen/store.cuh>

namespace codegen {

// y[m, n], in boxes that are Columns wide. If they do not divide a slice, its last two overlap.
template <class Element, int Columns>
struct Stored {
  static constexpr bool kNeedsStrips = false;
  Output<Element> output;

  __device__ const void* tensor_map() const { return output.mapped ? output.map : nullptr; }

  template <class Strip>
  struct Reader {
    static constexpr int kColumns = Strip::kFragments == 1 ? 8 : Columns;
    static_assert(kColumns <= Strip::kColumns);

    const Output<Element>& output;
    const Strip& strip;
    Box<Element, kColumns> box;

    __device__ Reader(const Stored& y, const Strip& strip) : output(y.output), strip(strip) {}
    __device__ Fragment operator()(int) const { return {}; }

    template <class Store>
    __device__ void take(int fragment, const Fragment& values, Store& store) {
      take(fragment, strip.cleared ? Fragment{} : values, store, strip);
    }

    // `place` is the strip as the store should see it.
    template <class Store, class Place>
    __device__ void take(int fragment, const Fragment& values, Store& store, const Place& place) {
      const int along = fragment % Strip::kMmaN;
      if (!box.put(along, values) && along + 1 < Strip::kMmaN) return;
      Box<Element, kColumns> latest;
      CUTE_UNROLL
      for (int i = 0; i < box.kFragments; ++i) latest.packed[i] = box.packed[(along + 1 + i) % box.kFragments];
      store.write(output, latest, place, strip.first_row(fragment), strip.first_column(fragment) + 8 - kColumns);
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
