// One warp's 8 filters, which stay in its registers, and their product with a patch.
//
// A step along K is one vector of channels at one tap, and an mma.sync takes two. Where the 8 filters belong to
// several groups, their weights form a block-diagonal matrix.
#pragma once

#include <codegen/patch/geometry.cuh>
#include <codegen/sm80/slabs.cuh>

namespace codegen::patch {

// With any strides, since a block reads its filters once.
template <class Element>
struct Filters {
  const Element* data;
  int64_t filter_step, row_step, column_step, channel_step;

  __device__ const Element& operator()(int filter, int row, int column, int channel) const {
    return data[filter * filter_step + row * row_step + column * column_step + channel * channel_step];
  }

  // Whether each even channel and the next make an aligned word.
  __device__ bool in_pairs() const {
    return channel_step == 1 && (reinterpret_cast<uint64_t>(data) / 2 | filter_step | row_step | column_step) % 2 == 0;
  }
};

template <class Element, class Taps, class Group, int Lines, int Warps, int Images>
class Product {
  static constexpr int kVectors = Group::vectors(8), kSteps = Taps::kColumns * kVectors;  // of a row of taps

 public:
  using Patch = patch::Patch<Taps, Group, Lines, Warps, Images>;
  using Sums = Fragment[Lines];

  // Takes this warp's share of a tile's filters. The convolution has `count` in all.
  __device__ void load(Filters<Element> filters, int tile_filter, int count) {
    // Or the compiler keeps the offset of every weight, for the whole kernel.
    asm volatile("" : "+l"(filters.row_step), "+l"(filters.column_step), "+l"(filters.channel_step));
    filter_ = tile_filter + threadIdx.x / 32 * 8;
    const int patch_vector = Group::first_channel(tile_filter) / 8;
    vector_ = ::min(Group::first_channel(filter_) / 8 - patch_vector, Patch::kVectors - kVectors);
    const int filter = filter_ + fragment_row();
    const int first = 8 * (patch_vector + vector_) + fragment_column() - Group::first_channel(filter);
    const bool in_pairs = Group::kChannels % 2 == 0 && filters.in_pairs();
    filters.data += filter * filters.filter_step + first * filters.channel_step;
    const auto own = [&](int channel) { return filter < count && unsigned(first + channel) < Group::kChannels; };
    if (in_pairs) {  // each load has a line for each of 8 filters, and L1 takes them one at a time
      filters.channel_step = 1;
      hold([&](int row, int column, int channel) -> uint32_t {
        return own(channel) ? reinterpret_cast<const uint32_t&>(filters(0, row, column, channel)) : 0;
      });
    } else {
      hold([&](int row, int column, int channel) {
        const auto bits = [&](int c) -> uint32_t { return own(c) ? filters(0, row, column, c).raw() : 0; };
        return bits(channel) | bits(channel + 1) << 16;
      });
    }
  }

  // Each line of the patch is read once for each column of taps, and serves every row of taps from registers.
  __device__ void multiply(const Patch& patch, Sums& sums) const {
    const cute::uint128_t* own = patch.vectors + Patch::shift(lane_index() % kPixels) + vector_;
    cute::for_each(cute::make_int_sequence<Patch::kHeight>{}, [&](auto y) {
      if constexpr (is_read(y)) {
        CUTE_UNROLL
        for (int step = 0; step < kSteps; step += 2) {
          const bool two = step + 1 < kSteps;
          const auto& source = own[Patch::index(y, 0, 0) + offset(two && lane_index() >= 16 ? step + 1 : step)];
          sm80::Block a;
          if (two) cute::SM75_U32x4_LDSM_N::copy(source, a[0], a[1], a[2], a[3]);
          if (!two) cute::SM75_U32x2_LDSM_N::copy(source, a[0], a[1]);
          CUTE_UNROLL
          for (int row = 0; row < Taps::kRows; ++row) {
            const int line = line_of(y, row);
            if (line >= 0 && two) sm80::multiply_add<Element>(sums[line].values, a, &weights_[row][step]);
            if (line >= 0 && !two) multiply_add_half(sums[line].values, a, weights_[row][step]);
          }
        }
      }
    });
  }

  // An infinity or a NaN times another group's weight of zero is NaN. So a thread that has one sums again, by itself.
  __device__ void keep_groups_apart(const Patch& patch, const Filters<Element>& filters, int tile_filter, int count,
                                    Sums& sums) const {
    float total = 0;
    CUTE_UNROLL
    for (int i = 0; i < 4 * Lines; ++i) total += sums[i / 4].values[i % 4];
    if (!Group::kMixes || !isnan(total)) return;
#pragma unroll 1
    for (int i = 0; i < 4 * Lines; ++i) {
      const int filter = filter_ + fragment_column() + i % 2, pixel = fragment_row() + i / 2 % 2 * 8;
      const int first = Group::first_channel(filter) - Group::first_channel(tile_filter) / 8 * 8;
      const float sum = filter < count ? plain_sum(patch, filters, i / 4, pixel, filter, first) : 0;
      CUTE_UNROLL
      for (int j = 0; j < 4 * Lines; ++j) {
        float& held = sums[j / 4].values[j % 4];
        held = j == i && isnan(held) ? sum : held;
      }
    }
  }

 private:
  // `pair(row, column, channel)` gives the weights of two channels, counted from this thread's first.
  template <class Pair>
  __device__ void hold(const Pair& pair) {
    CUTE_UNROLL
    for (int i = 0; i < Taps::kRows * kSteps; ++i) {
      weights_[i / kSteps][i % kSteps] = pair(i / kSteps, i % kSteps / kVectors, i % kVectors * 8);
    }
  }

  static constexpr int offset(int step) { return Patch::index(0, step / kVectors * Taps::kDilation, step % kVectors); }

  // The line of the tile that multiplies line y of the patch by this row of taps, or -1.
  static constexpr int line_of(int y, int row) {
    const int top = y - row * Taps::kDilation;
    return top >= 0 && top % Taps::kStride == 0 && top / Taps::kStride < Lines ? top / Taps::kStride : -1;
  }

  static constexpr bool is_read(int y, int row = 0) {
    return row < Taps::kRows && (line_of(y, row) >= 0 || is_read(y, row + 1));
  }

  static __device__ void multiply_add_half(float* sums, const uint32_t* a, uint32_t b) {
    using Instruction = cute::conditional_t<cute::is_same_v<Element, half_t>, cute::SM80_16x8x8_F32F16F16F32_TN,
                                            cute::SM80_16x8x8_F32BF16BF16F32_TN>;
    Instruction::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], b, sums[0], sums[1], sums[2], sums[3]);
  }

  // The filter's group starts at channel `first` of the patch.
  static __device__ float plain_sum(const Patch& patch, const Filters<Element>& filters, int line, int pixel,
                                    int filter, int first) {
    float sum = 0;
#pragma unroll 1
    for (unsigned i = 0; i < Taps::kRows * Taps::kColumns * Group::kChannels; ++i) {
      const int channel = i % Group::kChannels, tap = i / Group::kChannels;
      const int row = tap / Taps::kColumns, column = tap % Taps::kColumns;
      const int y = line * Taps::kStride + row * Taps::kDilation, x = column * Taps::kDilation;
      const cute::uint128_t* vectors = patch.vectors + Patch::shift(pixel) + Patch::index(y, x, 0);
      const Element value = reinterpret_cast<const Element*>(vectors)[first + channel];
      sum = fmaf(float(value), float(filters(filter, row, column, channel)), sum);
    }
    return sum;
  }

  uint32_t weights_[Taps::kRows][kSteps];
  int filter_;  // the warp's first
  int vector_;  // the first of a pixel's in the patch that the warp reads
};

}  // namespace codegen::patch
