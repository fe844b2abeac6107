"""MXFP4 and NVFP4: their publishers' arrays, and the bits that `float4.cuh` reads."""

import math
from typing import Any, NamedTuple

from ..core.errors import ArgumentError, ArgumentTypeError
from ..dtypes import dtype_name
from ..formats import FLOAT4_GROUPS
from . import arrays
from .arrays import Array
from .layout import STAGE, Layout

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of a code's last three bits. Its first is the sign.
_POWERS = tuple(2.0 ** (x - 127) for x in range(255))  # those of e8m0 that are not NaN
_E4M3 = tuple(x / 512 if x < 8 else (8 + x % 8) * 2.0 ** (x // 8 - 10) for x in range(127))  # all that are not NaN
# The same with five bits of exponent, so that none is subnormal.
_E5M3 = (0, *(8 * (21 + math.frexp(x)[1]) + int(16 * math.frexp(x)[0]) - 8 for x in _E4M3[1:]))
_NV_MULTIPLIER = 128.0  # that the kernel's weights lack
_MAX_MULTIPLIER = 1e35
_TOP = 254  # the stored exponent of a column's greatest scale
_ROTATIONS = (6, 2, 28)  # to the left, which bring a word's first three pairs to their places


class Plain(NamedTuple):
    """A weight as `[..., K, N]`, in arrays of int32 but for the multipliers."""

    kind: str
    codes: Array
    scales: Array  # [..., groups, N]: the bytes of e8m0 or of e4m3
    multipliers: Array | None = None  # of NVFP4: [..., N], in fp32


def of_mxfp4(blocks: Array, scales: Array) -> Plain:
    xp = _namespace(blocks=blocks, scales=scales)
    if len(blocks.shape) < 3 or blocks.shape[-1] != 16 or tuple(scales.shape) != tuple(blocks.shape[:-1]):
        raise ArgumentError(
            f"blocks is {list(blocks.shape)} and scales is {list(scales.shape)}; they must be [..., N, K/32, 16] and"
            " [..., N, K/32]."
        )
    if dtype_name(scales.dtype) == "e8m0":
        scales = xp.round(xp.log2(_finite("scales", scales))) + 127
    elif dtype_name(scales.dtype) != "uint8":
        raise ArgumentTypeError(f"scales is {dtype_name(scales.dtype)}, and must be uint8 or e8m0.")
    codes = _nibbles("blocks", xp.reshape(blocks, (*blocks.shape[:-2], blocks.shape[-2] * 16)))
    return Plain("mxfp4", codes, arrays.cast(scales, "int32").swapaxes(-1, -2))


def of_nvfp4(codes: Array, scales: Array, multiplier: Array | None, divisor: Array | None) -> Plain:
    xp = _namespace(codes=codes, scales=scales)
    if (multiplier is None) == (divisor is None):
        raise ArgumentError(
            "give exactly one of multiplier= and divisor=. ModelOpt's weight_scale_2 is a multiplier, and"
            " compressed-tensors' weight_global_scale is a divisor."
        )
    if len(codes.shape) < 2 or codes.shape[-1] % 8 or tuple(scales.shape) != (*codes.shape[:-1], codes.shape[-1] // 8):
        raise ArgumentError(
            f"codes is {list(codes.shape)} and scales is {list(scales.shape)}; they must be [..., N, K/2] and"
            " [..., N, K/16]."
        )
    if dtype_name(scales.dtype) == "e4m3":
        values = _finite("scales", scales)
        places = xp.searchsorted(arrays.constant(_E4M3, "fp32", codes), xp.reshape(values, (-1,)))
        scales = xp.where(values < 0, -1, xp.reshape(places, tuple(values.shape)))
    elif dtype_name(scales.dtype) != "uint8":
        raise ArgumentTypeError(f"scales is {dtype_name(scales.dtype)}, and must be e4m3 or its bytes.")
    name, given = ("divisor", divisor) if multiplier is None else ("multiplier", multiplier)
    factors = _for_each_column(name, given, codes)
    if multiplier is None and bool((factors == 0).any()):
        raise ArgumentError("divisor holds a zero.")
    if bool((xp.abs(factors) < 1 / _MAX_MULTIPLIER if multiplier is None else xp.abs(factors) > _MAX_MULTIPLIER).any()):
        raise ArgumentError(f"{name} would take the weights beyond fp32's range.")
    scales = arrays.cast(scales, "int32").swapaxes(-1, -2)
    return Plain("nvfp4", _nibbles("codes", codes), scales, 1 / factors if multiplier is None else factors)


def pack(plain: Plain) -> tuple[Array, Array, Array, Layout]:
    """The words, the factors, the multipliers as `[..., 1, N]`, and the layout."""
    kind, codes, scales, multipliers = plain
    layout = Layout.checked(tuple(codes.shape), 4, None, ("scales",))._replace(
        group_size=FLOAT4_GROUPS[kind], kind=kind
    )
    xp, (*batch, _, columns) = arrays.namespace(codes=codes), layout.shape
    if not layout.slabs:
        raise ArgumentError("the weight has no rows.")
    if bool(((scales < 0) | (scales > (_TOP if kind == "mxfp4" else len(_E4M3) - 1))).any()):
        raise ArgumentError("scales holds a NaN" + ", or a negative number" * (kind == "nvfp4") + ".")
    if multipliers is None:
        top = xp.clip(xp.max(scales, axis=-2, keepdims=True), 2, None)  # so that the multiplier is not subnormal
        scales, multipliers = scales + (_TOP - top), arrays.lookup(_POWERS, top - 1, "fp32")
    else:  # a stored scale of zero is not quite that in bf16
        codes = codes * arrays.cast(_spread(scales, layout) > 0, "int32")
        scales, multipliers = arrays.lookup(_E5M3, scales, "int32"), _NV_MULTIPLIER * multipliers[..., None, :]
    scales = arrays.padded(scales, -2, STAGE // layout.group_rows)
    factors = layout.pack_factors([arrays.joined((scales[..., index::4, :] for index in range(4)), 8)])
    return _placed(layout.pack(codes)), factors, arrays.dense(multipliers, (*batch, 1, columns)), layout


def unpack(words: Array, factors: Array, multipliers: Array, layout: Layout) -> Plain:
    xp, codes = arrays.namespace(words=words), layout.unpack(_in_order(words))
    scales = arrays.split(factors[..., 0, : layout.shape[-1]], 8, -2)[..., : layout.groups, :]
    if layout.kind == "mxfp4":
        return Plain(layout.kind, codes, scales + arrays.cast(xp.round(xp.log2(multipliers)), "int32") + 128 - _TOP)
    back = [_E5M3.index(x) if x in _E5M3 else 0 for x in range(256)]
    return Plain(layout.kind, codes, arrays.lookup(back, scales, "int32"), multipliers[..., 0, :] / _NV_MULTIPLIER)


def scales_of(plain: Plain) -> Array:
    """In fp32, with the multipliers."""
    if plain.multipliers is None:
        return arrays.lookup(_POWERS, plain.scales, "fp32")
    return arrays.lookup(_E4M3, plain.scales, "fp32") * plain.multipliers[..., None, :]


def values_of(plain: Plain, layout: Layout) -> Array:
    signed = (*MAGNITUDES, *(-x for x in MAGNITUDES))
    return arrays.lookup(signed, plain.codes, "fp32") * _spread(scales_of(plain), layout)


def _namespace(**required: Array) -> Any:
    for name, array in required.items():
        if array is None:
            raise ArgumentTypeError(f"{name} is None, and must be an array.")
    return arrays.namespace(**required)


def _spread(by_group: Array, layout: Layout) -> Array:
    groups = arrays.positions(layout.shape[-2], by_group) // layout.group_rows
    return arrays.namespace(by_group=by_group).take(by_group, groups, axis=-2)


def _nibbles(name: str, packed: Array) -> Array:
    """From `[..., N, K/2]`, whose low nibble is the even k."""
    if dtype_name(packed.dtype) != "uint8":
        raise ArgumentTypeError(f"{name} is {dtype_name(packed.dtype)}, and must be uint8. View it as that.")
    xp, wide = arrays.namespace(packed=packed), arrays.cast(packed, "int32")
    codes = xp.reshape(xp.stack([wide & 15, wide >> 4], axis=-1), (*packed.shape[:-1], 2 * packed.shape[-1]))
    return codes.swapaxes(-1, -2)


def _finite(name: str, array: Array) -> Array:
    if not arrays.finite(array):
        raise ArgumentError(f"{name} holds a NaN or an infinity.")
    return arrays.cast(array.detach() if hasattr(array, "detach") else array, "fp32")


def _for_each_column(name: str, given: Array, codes: Array) -> Array:
    """One for the tensor, for each matrix, or for each column."""
    given = arrays.constant([given], "fp32", codes) if isinstance(given, int | float) else given
    xp, shape, wanted = arrays.namespace(codes=codes, **{name: given}), tuple(given.shape), tuple(codes.shape[:-1])
    readings = {
        (1,) * len(wanted): math.prod(shape) == 1,
        (*wanted[:-1], 1): shape in [wanted[:-1] + (1,) * x for x in range(3)],
    }
    readings[wanted] = readings.get(wanted) or shape in (wanted, (*wanted, 1))
    if not (fitting := [reading for reading, fits in readings.items() if fits]):
        shapes = ", ".join(dict.fromkeys(["[]", str(list(wanted[:-1]))]))
        raise ArgumentError(f"{name} has shape {list(shape)}, and must be {shapes} or {list(wanted)}.")
    return xp.broadcast_to(xp.reshape(_finite(name, given), fitting[0]), wanted)


def _placed(words: Array) -> Array:
    """From words whose halves each have four codes in order."""
    pairs = [(words >> 4 * j & 0x00070007) << 6 | (words >> 4 * j & 0x00080008) << 12 for j in range(4)]
    last = pairs[3] & ~0x00400040 | (pairs[3] & 0x00400040) << 8
    return arrays.joined([last, *(_rotated(x, 32 - by) for x, by in zip(pairs, _ROTATIONS, strict=False))], 0)


def _in_order(words: Array) -> Array:
    pairs = [*(_rotated(words, by) for by in _ROTATIONS), words & ~0x00400040 | words >> 8 & 0x00400040]
    return arrays.joined((x >> 6 & 0x00070007 | x >> 12 & 0x00080008 for x in pairs), 4)


def _rotated(words: Array, by: int) -> Array:
    return words << by | words >> 32 - by & (1 << by) - 1
