"""Packs an attention mask into bits, once for any number of calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.errors import ArgumentError, NoKernelError, no_kernel
from ...integers import is_whole
from ...planning.call import Call
from ...planning.operation import Caller, Operation
from ...planning.plan import Report
from ...planning.planner import Outcome, Planner
from ...planning.views import View
from .packing import BlockMask, booleans, pack, words_shape

__all__ = ["OPERATION", "BlockMask", "block_mask"]


class Options(NamedTuple):
    keys: int  # that each boolean stands for


class Checked(NamedTuple):
    mask: View
    keys: int
    bits: View


def infer(call: Call[Options]) -> Checked:
    mask, keys = booleans(call.arrays["mask"]), call.options.keys
    return Checked(mask, keys, call.output(words_shape(mask.shape, keys), "int32"))


def choose(planner: Planner, checked: Checked) -> Checked | None:
    try:
        planner.helper("pack_mask")
    except NoKernelError:  # it comes with any attention that takes a mask
        raise no_kernel({"name": "masked", "op": "attention", "dtype": "bf16", "head_dim": 128, "mask": True}) from None
    return checked if checked.bits.elements else None


def bind(planner: Planner, checked: Checked) -> Outcome:
    pack(planner, *checked)
    return Outcome(None, planner.sms)


OPERATION = Operation(
    name="block_mask",
    arrays=("mask",),
    options=Options,
    dtypes=("bool", "int32"),
    infer=infer,
    choose=choose,
    bind=bind,
)


def block_mask(
    self: Caller, mask: Any, /, block: Sequence[int] = (1, 1), *, stream: object = None, sms: int | None = None
) -> Any:
    """A `BlockMask` for `attention`, from booleans `[..., queries, keys]`. Each may stand for a `block` of those."""
    if not isinstance(block, (tuple, list)) or len(block) != 2 or not all(is_whole(x, 1, 2**20) for x in block):
        raise ArgumentError(f"block is {block!r}, and must be a count of queries and one of keys, as in (128, 128).")
    bits = self._call(OPERATION, None, Options(int(block[1])), (mask,), None, {}, None, stream, sms)
    return (
        bits if isinstance(bits, Report) else BlockMask(bits, self._describe(mask)[0], (int(block[0]), int(block[1])))
    )
