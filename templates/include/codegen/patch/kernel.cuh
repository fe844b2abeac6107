// A convolution of small groups, or a depthwise one, on tensor cores. It serves every architecture.
//
// A block copies the patch of the image that a tile needs to shared memory, once, and reads each tap from there as a
// shifted view. It is persistent, and loads its next patch while it multiplies this one.
#pragma once

#include <codegen/patch/product.cuh>
#include <codegen/scheduler.hpp>

namespace codegen::patch {

template <class Epilogue, class Element, class Result, class Taps, class Group, int Lines, int Warps, int Images>
class Kernel {
  using Product = patch::Product<Element, Taps, Group, Lines, Warps, Images>;
  static constexpr int kFilters = 8 * Warps, kRun = kPixels / Images;
  static constexpr int kResultPitch = (kFilters * sizeof(Result) | 16) / sizeof(Result);  // odd, in vectors

  struct Shared {
    typename Product::Patch patches[2];
    alignas(16) Result results[Lines * kPixels][kResultPitch];
  };

 public:
  static constexpr int kThreads = 32 * Warps, kSharedBytes = sizeof(Shared);

  // Correct for any number of blocks. With a multiple of the tiles along the filters, each keeps to the same filters.
  template <class... Operands>
  static __device__ void run(const Image<Element>& image, const Filters<Element>& filters, const Output<Result>& out,
                             const Operands&... operands) {
    extern __shared__ __align__(128) char memory[];
    auto& shared = *reinterpret_cast<Shared*>(memory);
    const Tiles tiles(image, out);
    wait_for_inputs();
    release_next_kernel();
    if (blockIdx.x >= tiles.count) return;

    Product product;
    Tile next = tiles[blockIdx.x];
    shared.patches[0].load(image, next);
    int held = -1;  // the first filter of the tile whose weights are in registers
    for (unsigned index = blockIdx.x, stage = 0; index < tiles.count; index += gridDim.x, stage ^= 1) {
      const Tile tile = next;
      if (tile.filter != held) product.load(filters, held = tile.filter, out.channels);
      sm80::cp_async_wait<0>();
      __syncthreads();  // the patch is whole, and everyone is done with the last tile's patch and results
      if (index + gridDim.x < tiles.count) shared.patches[stage ^ 1].load(image, next = tiles[index + gridDim.x]);

      typename Product::Sums sums = {};
      product.multiply(shared.patches[stage], sums);
      product.keep_groups_apart(shared.patches[stage], filters, tile.filter, out.channels, sums);
      finish(sums, Pixels(image, tile), tile.filter, out.channels, shared, operands...);
      __syncthreads();  // which also lets the output be an operand
      write(shared, Pixels(image, tile), tile.filter, out);
    }
  }

 private:
  // They go along the filters first, so that the blocks that run together read whole pixels.
  struct Tiles {
    unsigned deep, across, down, images, count;

    __device__ Tiles(const Image<Element>& image, const Output<Result>& out)
        : deep((out.channels - 1) / kFilters + 1),
          across((image.width.out - 1) / kRun + 1),
          down((image.height.out - 1) / Lines + 1),
          images(quotient(out.lines, image.height.out)),
          count((images + Images - 1) / Images * down * across * deep) {}

    __device__ Tile operator[](unsigned index) const {
      const unsigned place = quotient(index, deep), band = quotient(place, across), set = quotient(band, down);
      return {int(set) * Images, int(band - set * down) * Lines, int(place - band * across) * kRun,
              int(index - place * deep) * kFilters, int(images - set * Images)};
    }
  };

  // A tile's pixels, as the output numbers them.
  struct Pixels {
    int first, step, lines, width;  // the last two count those that are inside the output
    int image_step;                 // 0 if there is no second image

    __device__ Pixels(const Image<Element>& image, const Tile& tile)
        : first((tile.image * image.height.out + tile.y) * image.width.out + tile.x),
          step(image.width.out),
          lines(image.height.out - tile.y),
          width(image.width.out - tile.x),
          image_step(tile.images > 1 ? image.height.out * image.width.out : 0) {}

    __device__ bool holds(unsigned x) const { return int(x % kRun) < width && (x < kRun || image_step); }

    // One outside the output becomes the nearest inside, so that its operands can be read.
    __device__ int operator()(int line, unsigned x) const {
      return first + ::min(line, lines - 1) * step + ::min(int(x % kRun), width - 1) + x / kRun * image_step;
    }
  };

  template <class... Operands>
  static __device__ void finish(const typename Product::Sums& sums, const Pixels& pixels, int tile_filter, int count,
                                Shared& shared, const Operands&... operands) {
    const int filter = threadIdx.x / 32 * 8 + fragment_column();
    using Pair = cutlass::AlignedArray<Result, 2>;
    CUTE_UNROLL
    for (int i = 0; i < 2 * Lines; ++i) {
      const int line = i / 2, x = i % 2 * 8 + fragment_row();
      cutlass::Array<float, 2> pair;
      CUTE_UNROLL
      for (int right = 0; right < 2; ++right) {
        const int n = tile_filter + ::min(filter + right, count - tile_filter - 1);
        pair[right] = Epilogue::apply(sums[line].values[i % 2 * 2 + right], operands(pixels(line, x), n)...);
      }
      Pair narrow;
      static_cast<cutlass::Array<Result, 2>&>(narrow) = cutlass::NumericArrayConverter<Result, float, 2>{}(pair);
      reinterpret_cast<Pair&>(shared.results[line * kPixels + x][filter]) = narrow;
    }
  }

  // A warp has only 16 bytes of each pixel. Written by the block together, they fill whole sectors.
  static __device__ void write(const Shared& shared, const Pixels& pixels, int tile_filter, const Output<Result>& out) {
    const int filter = threadIdx.x % Warps * 8, x = threadIdx.x / Warps % kPixels;
    if (!pixels.holds(x) || filter >= out.channels - tile_filter) return;
    for (int line = threadIdx.x / Warps / kPixels; line < ::min(Lines, pixels.lines); line += 2) {
      store(out, pixels(line, x), tile_filter + filter,
            reinterpret_cast<const Vector<Result>&>(shared.results[line * kPixels + x][filter]));
    }
  }
};

}  // namespace codegen::patch
