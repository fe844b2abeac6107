// The scales of A and B, which each warp reads for its own strip, straight from the caller's arrays.
//
// Scales that change along K multiply the sums of each stage as they are promoted. The others multiply a tile's sums
// once, before anything else sees them. So the reductions and the epilogue know nothing of either.
#pragma once

#include <codegen/scale_array.cuh>
#include <codegen/tiles.cuh>

namespace codegen {

constexpr int kScaledDepth = 128;  // of a stage whose sums have scales of their own

// The smallest block of elements with one scale that a kernel takes: Extent along M or N, and Depth along K.
template <int Extent, int Depth>
struct ScaleBlock {
  static constexpr int kExtent = Extent;
  static constexpr bool kByStage = Depth == kScaledDepth, kOnce = Depth < 0;
};
using NoScales = ScaleBlock<0, 0>;

// What a kernel without scales has in the place of a Scaler.
struct Unscaled {
  static constexpr bool kByStage = false;
  struct Stage {
    __device__ void add(Fragment& sum, const float* terms, int) const {
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) sum.values[i] += terms[i];
    }
  };

  template <class... Unused>
  __device__ explicit Unscaled(const Unused&...) {}
  __device__ Stage stage(int) { return {}; }
  __device__ void finish(Fragment*) const {}
};

// Made for each tile. A warp's fragments go slice by slice, and in each `gate` comes before `up`.
template <class Product, class BlockA, class BlockB, int Ahead>
class Scaler {
  using Strip = typename Product::WarpStrip;
  static constexpr int kSlices = Strip::kMmaM, kColumns = Product::kSums * Strip::kColumns, kAcross = kColumns / 8;
  // Where each column has its own scale, the lanes share out the columns. Otherwise each lane has all the spans of
  // columns that share one, and a quad's lanes share out the next few stages.
  static constexpr bool kByColumn = BlockB::kExtent == 1;
  static constexpr int kSpan = kByColumn ? 32 : BlockB::kByStage ? cute::gcd(Strip::kColumns, BlockB::kExtent) : 1;
  static constexpr int kAhead = kByColumn && BlockB::kByStage ? 1 : Ahead;
  static constexpr int kOfA = BlockA::kByStage ? 2 * kSlices : BlockA::kOnce ? (kSlices + 1) / 2 : 0;
  static constexpr int kOfB = BlockB::kByStage || BlockB::kOnce ? (kColumns + kSpan - 1) / kSpan : 0;

 public:
  static constexpr bool kByStage = BlockA::kByStage || BlockB::kByStage;

  struct Stage {
    float a[2 * kSlices], b[cute::max(kOfB, 1)];

    template <class Sum>
    __device__ void add(Fragment& sum, const Sum* terms, int fragment) const {
      const int along = fragment % kAcross;
      float columns[2] = {1.0f, 1.0f};
      if constexpr (BlockB::kByStage) {
        CUTE_UNROLL
        for (int i = 0; i < 2; ++i) columns[i] = kByColumn ? of_column(b, along, i) : b[8 * along / kSpan];
      }
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float row = BlockA::kByStage ? a[fragment / kAcross * 2 + i / 2] : 1.0f;
        sum.values[i] = fmaf(float(terms[i]), row * columns[i % 2], sum.values[i]);
      }
    }
  };

  // The tile's iterations take the stages `first`, `first + step` and so on. Positions beyond a matrix read its last.
  template <class Arguments>
  __device__ Scaler(const Arguments& in, const TileWork& work, int warp, int first, int step)
      : a_(in.a_scales), b_(in.b_scales), batch_(::max(work.batch, 0)), step_(step) {
    next_ = first + lane_index() % kAhead * step, last_ = ::max(in.k - 1, 0) / kScaledDepth;
    CUTE_UNROLL
    for (int i = 0; i < kOfA; ++i) {
      const int slice = BlockA::kByStage ? i / 2 : ::min(2 * i + lane_index() / 16, kSlices - 1);
      const int row = slice * Strip::kMmaStride + (BlockA::kByStage ? i % 2 * 8 + fragment_row() : lane_index() % 16);
      rows_[i] = a_.block_of(in.row_of_a(work, work.row + Product::strip_row(warp) + row));
    }
    CUTE_UNROLL
    for (int i = 0; i < kOfB; ++i) {
      const int place = ::min(i * kSpan + kByColumn * lane_index(), kColumns - 1), half = place / Strip::kColumns;
      const int column = work.column + Product::strip_column(warp) + place - half * Strip::kColumns;
      columns_[i] = b_.block_of(half * in.n + ::min(column, in.n - 1));
    }
    fetch(true, true);
  }

  // The scales of the next iteration. `phase` is its number modulo Ahead, which an unrolled loop has as a constant.
  __device__ Stage stage(int phase) {
    if (phase % kAhead == 0) {
      convert(BlockA::kByStage, BlockB::kByStage);
      next_ += kAhead * step_;
      fetch(BlockA::kByStage, BlockB::kByStage);
    }
    const auto own = [&](float value) { return kAhead > 1 ? __shfl_sync(~0u, value, phase, kAhead) : value; };
    Stage stage;
    CUTE_UNROLL
    for (int i = 0; i < kOfA * BlockA::kByStage; ++i) stage.a[i] = own(a_values_[i]);
    CUTE_UNROLL
    for (int i = 0; i < kOfB * BlockB::kByStage; ++i) stage.b[i] = own(b_values_[i]);
    return stage;
  }

  __device__ void finish(Fragment* sums) {
    convert(BlockA::kOnce, BlockB::kOnce);
    CUTE_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      float rows[2] = {1.0f, 1.0f};
      CUTE_UNROLL
      for (int i = 0; i < 2 * BlockA::kOnce; ++i) {
        rows[i] = __shfl_sync(~0u, a_values_[slice / 2], slice % 2 * 16 + i * 8 + fragment_row());
      }
      CUTE_UNROLL
      for (int i = 0; i < 4 * kAcross; ++i) {
        float& sum = sums[slice * kAcross + i / 4].values[i % 4];
        sum = (Product::kIntegerSums && !kByStage ? float(__float_as_int(sum)) : sum) * rows[i / 2 % 2];
      }
    }
    CUTE_UNROLL
    for (int i = 0; i < 2 * kAcross * BlockB::kOnce; ++i) {
      const float column = of_column(b_values_, i / 2, i % 2);
      CUTE_UNROLL
      for (int j = 0; j < 2 * kSlices; ++j) sums[j / 2 * kAcross + i / 2].values[j % 2 * 2 + i % 2] *= column;
    }
  }

 private:
  // The left or the right of a lane's columns in a fragment.
  static __device__ float of_column(const float* values, int along, int right) {
    return __shfl_sync(~0u, values[along / 4], along % 4 * 8 + fragment_column() + right);
  }

  __device__ void fetch(bool a, bool b) {
    const int stage = ::max(0, ::min(next_, last_));
    if (a && kOfA) a_.load(a_.at(batch_, stage * BlockA::kByStage), rows_, a_bits_);
    if (b && kOfB) b_.load(b_.at(batch_, stage * BlockB::kByStage), columns_, b_bits_);
  }

  __device__ void convert(bool a, bool b) {
    CUTE_UNROLL
    for (int i = 0; i < kOfA * a; ++i) a_values_[i] = a_.value(a_bits_[i]);
    CUTE_UNROLL
    for (int i = 0; i < kOfB * b; ++i) b_values_[i] = b_.value(b_bits_[i]);
  }

  const Scales &a_, &b_;
  int batch_, step_, next_, last_;
  int rows_[cute::max(kOfA, 1)], columns_[cute::max(kOfB, 1)];  // of the scales
  uint32_t a_bits_[cute::max(kOfA, 1)] = {}, b_bits_[cute::max(kOfB, 1)] = {};
  float a_values_[cute::max(kOfA, 1)], b_values_[cute::max(kOfB, 1)];
};

template <class Mainloop, class BlockA, class BlockB>
struct ScaledMainloop : Mainloop {
  static constexpr bool kIntegerSums = false;

  struct Arguments : Mainloop::Arguments {
    Scales a_scales, b_scales;
  };
};

// One that loads the scales of Ahead stages at once, where it can.
template <class Mainloop, int Ahead>
struct ScalerFor {
  using Type = Unscaled;
};

template <class Mainloop, class BlockA, class BlockB, int Ahead>
struct ScalerFor<ScaledMainloop<Mainloop, BlockA, BlockB>, Ahead> {
  using Type = Scaler<Mainloop, BlockA, BlockB, Ahead>;
};

}  // namespace codegen
