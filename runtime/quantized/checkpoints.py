"""Unpacks the arrays of AWQ and GPTQ checkpoints into codes `[..., K, N]` and zero points `[..., G, N]`."""

import math

from ..core.errors import ArgumentError, ArgumentTypeError
from ..dtypes import dtype_name
from ..integers import is_whole
from . import arrays
from .arrays import Array

_CONVENTIONS = ("gptq", "gptq_by_field", "gptq_v2", "gptqmodel_3bit")
_GPTQMODEL_3BIT = (0x24924924, 0x92492492 - 2**32, 0x49249249)  # what it subtracts from each run of three words


def awq(qweight: Array, qzeros: Array, scales: Array) -> tuple[Array, Array]:
    """Each word has 8 columns: the even ones in its lower half, and the odd ones in its upper."""
    xp = _checked(qweight, qzeros, scales)
    if {8 * qweight.shape[-1], 8 * qzeros.shape[-1]} != {scales.shape[-1]}:
        raise _mismatch(qweight, qzeros, scales, "AWQ's 4-bit GEMM layout has [K, N / 8], [G, N / 8] and [G, N]")

    def columns(words: Array) -> Array:
        halves = xp.reshape(arrays.split(words, 4, -1), (*words.shape, 2, 4))
        return xp.reshape(xp.moveaxis(halves, -1, -2), (*words.shape[:-1], scales.shape[-1]))

    return columns(qweight), columns(qzeros)


def gptq(qweight: Array, qzeros: Array, scales: Array, bits: int, convention: str) -> tuple[Array, Array]:
    """Codes are packed along K, and zero points along N."""
    _checked(qweight, qzeros, scales)
    if not is_whole(bits, 2) or bits not in (2, 3, 4, 8):
        raise ArgumentError(f"bits is {bits!r}, and GPTQ has 2, 3, 4 or 8.")
    if convention not in _CONVENTIONS:
        raise ArgumentError(f"checkpoint_format is {convention!r}, and must be one of {', '.join(_CONVENTIONS)}.")
    if convention == "gptqmodel_3bit" and bits != 3:
        raise ArgumentError(f"checkpoint_format is 'gptqmodel_3bit', and bits is {bits}.")
    columns = scales.shape[-1]
    if qweight.shape[-1] != columns or 32 * qzeros.shape[-1] != bits * columns or 32 * qweight.shape[-2] % bits:
        layout = f"GPTQ with bits={bits} has [K * {bits} / 32, N], [G, N * {bits} / 32] and [G, N]"
        raise _mismatch(qweight, qzeros, scales, layout)
    return arrays.split(qweight, bits, -2), _zero_points(qzeros, bits, convention)


def _zero_points(qzeros: Array, bits: int, convention: str) -> Array:
    """GPTQ's first version stores each zero point less 1. Its writers differ in what they make of a zero point of 0."""
    xp = arrays.namespace(qzeros=qzeros)
    if convention == "gptqmodel_3bit":
        words = [qzeros[..., index::3] + step for index, step in enumerate(_GPTQMODEL_3BIT)]
        qzeros = xp.reshape(xp.stack(words, axis=-1), tuple(qzeros.shape))
    stored = arrays.split(qzeros, bits, -1)
    if convention != "gptq":
        return (stored + int(convention == "gptq_by_field")) % (1 << bits)
    # Whole words were subtracted, so a 0 has borrowed from the next field. Three words of 3-bit fields count as one.
    run, fields, carry = math.lcm(32, bits) // bits, [], 0
    for index in range(run):
        total = stored[..., index::run] + 1 + carry
        fields.append(total % (1 << bits))
        carry = total >> bits
    return xp.reshape(xp.stack(fields, axis=-1), tuple(stored.shape))


def _checked(qweight: Array, qzeros: Array, scales: Array) -> Array:
    xp = arrays.namespace(qweight=qweight, qzeros=qzeros, scales=scales)
    for name, x in (("qweight", qweight), ("qzeros", qzeros)):
        if x is None or dtype_name(x.dtype) != "int32":
            raise ArgumentTypeError(f"{name} must be int32, not {getattr(x, 'dtype', None)}.")
    if scales is None:
        raise ArgumentTypeError("scales must be an array.")
    if min(x.ndim for x in (qweight, qzeros, scales)) < 2:
        raise _mismatch(qweight, qzeros, scales, "each must have at least two axes")
    return xp


def _mismatch(qweight: Array, qzeros: Array, scales: Array, rule: str) -> ArgumentError:
    shapes = f"qweight is {list(qweight.shape)}, qzeros {list(qzeros.shape)} and scales {list(scales.shape)}"
    return ArgumentError(f"{shapes}, and {rule}.")
