"""MXFP4 and NVFP4 as their specifications define them, with ml_dtypes as the reader."""

import ml_dtypes
import numpy


def decoded(packed):
    """From uint8 `[..., K/2]`, whose low nibble comes first."""
    codes = numpy.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
    return codes.view(ml_dtypes.float4_e2m1fn).astype(float)


def mxfp4(blocks, scales):
    """`[..., K, N]`, in float64."""
    values = decoded(blocks) * scales.view(ml_dtypes.float8_e8m0fnu).astype(float)[..., None]
    return values.reshape(*blocks.shape[:-2], -1).swapaxes(-1, -2)


def nvfp4(codes, scales):
    """Without the multiplier."""
    return (decoded(codes) * scales.view(ml_dtypes.float8_e4m3fn).astype(float).repeat(16, -1)).swapaxes(-1, -2)


def random_bytes(*shape, low=0, high=256):
    return numpy.random.default_rng(shape).integers(low, high, shape).astype(numpy.uint8)
