// Has TMA walk the pixels from a corner on, and load some channels of one tap of each.
#pragma once

#include <codegen/sm90/operand.cuh>
#include <codegen/volume.cuh>

namespace codegen::sm90 {

// `destination` is the tensor map, the barrier, with Multicast the mask of blocks, and the place in shared memory.
template <bool Multicast, class Element, class... Destination>
__device__ void load_pixels(const Image<Element>& image, int group, const Corner& at, const Tap& tap,
                            Destination... destination) {
  using Copy = cute::conditional_t<Multicast, cute::SM90_TMA_LOAD_IM2COL_MULTICAST_4D, cute::SM90_TMA_LOAD_IM2COL_4D>;
  Copy::copy(destination..., group * image.channels + tap.channel, at.x, at.y, at.image,
             tap.column * image.width.dilation, tap.row * image.height.dilation);
}

template <bool Multicast, class Element, class... Destination>
__device__ void load_pixels(const Volume<Element>& image, int group, const typename Volume<Element>::Corner& at,
                            const typename Volume<Element>::Tap& tap, Destination... destination) {
  using Copy = cute::conditional_t<Multicast, cute::SM90_TMA_LOAD_IM2COL_MULTICAST_5D, cute::SM90_TMA_LOAD_IM2COL_5D>;
  Copy::copy(destination..., group * image.channels + tap.channel, at.x, at.y, at.z, at.image,
             tap.column * image.width.dilation, tap.row * image.height.dilation, tap.plane * image.depth.dilation);
}

}  // namespace codegen::sm90
