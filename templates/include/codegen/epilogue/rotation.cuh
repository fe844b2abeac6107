// The port of rotate_half(x, Width, period=Period). rotate_pairs is that with a width of 2.
#pragma once

#include <codegen/epilogue/program.cuh>

namespace codegen {

// A strip starts on a period. Where half the width is a multiple of 8, a column's partner is in the same lane, and all
// that follows folds away.
template <int Width, int Period>
struct Rotation {
  static constexpr bool kNeedsStrips = false;

  template <class Strip>
  struct Reader {
    Fragment terms[Strip::kMmaN];  // of one slice

    __device__ Reader(const Rotation&, const Strip&) {}

    template <class Store>
    __device__ void take(int fragment, const Quad<Exchange>& values, Store&) {
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) terms[fragment % Strip::kMmaN].values[i] = values.values[i].term;
    }

    __device__ Quad<Exchange> operator()(int fragment) const {
      fragment %= Strip::kMmaN;
      Quad<Exchange> rotated{};
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        CUTE_UNROLL
        for (int half = 0; half < 2; ++half) {
          const unsigned lanes = lanes_in(half, 8 * fragment + i % 2);
          if (lanes == 0) continue;
          const float partner = half ? shifted(fragment, i, -Width / 2) : -shifted(fragment, i, Width / 2);
          if (lanes == 15 || lanes >> lane_index() % 4 & 1) rotated.values[i].result = partner;
        }
      }
      return rotated;
    }

   private:
    // Those of a quad whose column is in this half of the width, as bits. `first` is the first lane's column.
    static constexpr __device__ unsigned lanes_in(int half, int first) {
      const auto is_in = [=](int lane) { return unsigned((first + 2 * lane) % Period / (Width / 2) == half) << lane; };
      return is_in(0) | is_in(1) | is_in(2) | is_in(3);
    }

    // The term that is `by` columns from a lane's value i.
    __device__ float shifted(int fragment, int i, int by) const {
      const int pairs = (i % 2 + by) >> 1, lanes = pairs & 3, q = lane_index() % 4;
      const auto term = [&](int at) {
        return at >= 0 && at < Strip::kMmaN ? terms[at].values[i / 2 * 2 + ((i + by) & 1)] : 0.0f;
      };
      fragment += pairs >> 2;
      return lanes ? __shfl_sync(~0u, q >= lanes ? term(fragment) : term(fragment + 1), q + lanes, 4) : term(fragment);
    }
  };
};

}  // namespace codegen
