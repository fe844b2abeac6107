"""Queues a GEMM's launches. Only a quantized weight and staged addends need more than every product does."""

import dataclasses
import itertools
import math

from ...core.errors import ArgumentError
from ...helpers import repack
from ...helpers.reorder import Owners, reordered
from ...planning.planner import Outcome, Planner
from ...planning.views import View, dense_strides
from ...product import nibbles
from ...product.bind import launch
from ...product.spec import spec_of
from .choose import Chosen
from .pairs import with_staged_addends


def bind(planner: Planner, chosen: Chosen) -> Outcome:
    (checked, product, problem, selection), own = chosen, {}
    if quantized := checked.quantized:
        repeat = _repeat(product.b[0])
        own = quantized.bind(planner, selection.kernel, product.formula.b_parts, repeat)
        if quantized.order or checked.types.format.nibbles:
            a, rows = product.a, repack.as_rows(planner, product.a)
            owners = Owners(None, None, 1, rows.shape[0], a.shape[-2] * repeat, quantized.matrices)
            if checked.types.format.nibbles:
                rows, _, sums = nibbles.prepare(planner, rows, quantized, owners, a.shape[-2], None)
                own, problem = own | sums, problem._replace(k=rows.shape[-1])
            elif quantized.order:
                rows = reordered(planner, rows, quantized.order, owners)
            shape, strides = (
                (*a.shape[:-1], rows.shape[-1]),
                (*(rows.strides[0] * x for x in dense_strides(a.shape[:-1])), 1),
            )
            product = dataclasses.replace(product, a=rows.reshaped(shape, strides).broadcast(shape))
    if spec_of(selection.kernel).staged_addends:
        product, problem, own = with_staged_addends(planner, selection.kernel, product, problem)
    return launch(planner, product, problem, selection, checked.asked, own)


def _repeat(b: View) -> int:
    """How many batches in a row each matrix of a quantized `b` serves, once it has been broadcast."""
    axes = [(extent, bool(stride)) for extent, stride in zip(b.shape[:-2], b.strides, strict=False) if extent > 1]
    if [own for own, _ in itertools.groupby(own for _, own in axes)].count(True) > 1:
        raise ArgumentError(f"{b.name} is quantized, so it cannot be broadcast between two of its own batch axes.")
    return math.prod(extent for extent, _ in itertools.takewhile(lambda axis: not axis[1], reversed(axes)))
