"""The calls on which a grouped kernel is checked and timed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy

from ...checks.calls import Array, Call, Case, shape_text
from ...checks.inputs import Inputs
from ...product import calls as product

KEYS = ("tokens", "experts", "k", "n")

# Draws each token's expert, given the counts of the tokens and of the experts. One past the last stands for none.
Routing = Callable[[numpy.random.Generator, int, int], Any]


def uniform(random: numpy.random.Generator, tokens: int, experts: int) -> Any:
    return random.integers(experts, size=tokens)


def skewed_with_gaps(random: numpy.random.Generator, tokens: int, experts: int) -> Any:
    return numpy.where(random.random(tokens) < 0.05, experts, (experts * random.random(tokens) ** 2).astype(int))


def call(spec: dict[str, Any], shape: dict[str, int], routing: Routing = uniform) -> Call:
    return with_indices(spec, shape, "ends", ends(shape, routing))


def ends(shape: dict[str, int], routing: Routing) -> Array:
    def draw(random: numpy.random.Generator) -> Any:
        experts = shape["experts"]
        return numpy.bincount(routing(random, shape["tokens"], experts), minlength=experts)[:experts].cumsum()

    return Array((shape["experts"],), "int32", draw=draw)


def with_indices(spec: dict[str, Any], shape: dict[str, int], name: str, indices: Array) -> Call:
    tokens, experts, k, columns = (shape[key] for key in KEYS)
    n, (x, w) = (
        columns // product.formula_of(spec).sums,
        product.inputs(spec, (tokens, k), (experts, k, columns), k),
    )
    extents = {
        "column": (n,),
        "row": (tokens,),
        "element": (tokens, n),
        "group": (experts,),
        "group_column": (experts, n),
    }
    return product.call(spec, {"x": x, "w": w, name: indices}, (tokens, n), extents)


def awkward_cases(make: Callable[..., Call], spec: dict[str, Any], sms: int) -> Iterator[Case]:
    """Tiny; unaligned; mostly empty experts; a few long groups; few tiles with a long K; and more tiles than SMs."""
    m, n, k = spec["tile"]
    sizes = [(3, 2, 7, 10), (2 * m + 1, 3, 3 * k + 1, 2 * n + 2), (40, 300, k, 32), (23 * m, 3, k + 16, n + 32)]
    sizes += [(m + 9, 2, 2048, n + 16), (20, 3, 8192, 48), (12 * sms, sms, (spec["stages"] + 1) * k, 2 * n + 32)]
    sizes += [(m + 9, 2, k, columns) for columns in product.columns_past_constants(spec)]
    for size in sizes:
        shape = dict(zip(KEYS, (*size[:3], product.whole_columns(spec, size[3])), strict=True))
        yield Case(shape_text(shape), make(spec, shape, skewed_with_gaps))


def peer(inputs: Inputs) -> Callable[[], Any] | None:
    import torch

    x, w, ends = inputs.values().arrays
    if x.dtype != w.dtype or x.itemsize == 1 or "scales" in inputs.call.spec:  # the peer has the same numbers in bf16
        x, w = x.bfloat16(), w.bfloat16().mT.contiguous().mT
    return functools.partial(torch._grouped_mm, x, w, offs=ends) if x.dtype == torch.bfloat16 else None
