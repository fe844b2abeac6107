// A phase of a transposed convolution, whose filter is read where it is. Its taps go backwards, and each is a row-major
// matrix, from the input's channels to the output's. So B's batches are the taps. TMA walks the image.
#pragma once

#include <codegen/sm90/conv_mainloop.cuh>

namespace codegen::sm90 {

// In B's batches.
struct TapSteps {
  int first, plane, row, column;

  __device__ int of(const Tap& tap) const { return first + tap.row * row + tap.column * column; }

  template <class DeepTap>
  __device__ int of(const DeepTap& tap) const {
    return of(static_cast<const Tap&>(tap)) + tap.plane * plane;
  }
};

template <class Product, class ClusterShape, template <class> class Input = Image>
struct TurnedConvMainloop : ConvMainloop<Product, ClusterShape, Input> {
  using Plain = ConvMainloop<Product, ClusterShape, Input>;
  static constexpr bool kMayGather = false;
  static_assert(!Product::B::kKMajor);

  struct Arguments : Plain::Arguments {
    TapSteps taps;
  };

  static __device__ void load(const Arguments& in, typename Plain::Pipeline& pipeline,
                              typename Plain::PipelineState& state, typename Plain::Storage& storage,
                              const TileWork& work) {
    const int bytes = Product::B::template loaded_bytes<Plain::kTileN, Plain::kTileK>(in.n - work.column);
    Plain::walk(in, pipeline, state, storage, work, bytes, [&](uint64_t* full, const auto& tap) {
      Plain::load_b(in.b, in.b, in.n, storage, state.index(), full, {in.taps.of(tap), work.row, work.column},
                    unsigned(tap.channel) / Plain::kTileK, cache_hint(false));
    });
  }
};

}  // namespace codegen::sm90
