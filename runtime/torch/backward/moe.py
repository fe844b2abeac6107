"""`moe` where a gradient is wanted: two calls of `moe_gemm`, which autograd goes back through."""

from typing import Any

import torch

from ...core.errors import ArgumentError
from ...ops import moe_gemm
from ...ops.grouped_gemm.infer import GROUPED, Options
from ...ops.moe.infer import ROUTING_WEIGHT, weighed_epilogues
from ...planning.call import parse_formula


def composed(kernels: Any, options: Any, arrays: tuple[Any, ...], named: dict[str, Any], sms: int | None) -> Any:
    x, w_in, w_out, experts, weights = arrays
    if options.x_block or options.in_block or options.out_block:
        raise ArgumentError("moe has no gradients where its arrays are scaled. Use torch.no_grad().")
    if x.ndim != 2 or weights.shape != experts.shape:
        raise ArgumentError("x must be [T, d], and weights must have the shape of experts.")
    sources, names = _epilogues(options.activation, options.output, options.weigh, tuple(named))

    def multiply(index: int, weight: str, packing: Any, arrays: tuple[Any, ...], scales: Any) -> Any:
        own = {"w" + key.removeprefix(weight): x for key, x in named.items() if key.startswith(f"{weight}.")}
        own |= {name: scales if name == ROUTING_WEIGHT else named[name] for name in names[index]}
        keys = Options(sources[index], None, options.precision, packing, None, None)
        return kernels._call(moe_gemm.OPERATION, None, keys, arrays, None, own, None, None, sms)

    hidden = multiply(0, "w_in", options.in_packing, (x, w_in, experts), weights).flatten(0, -2)
    each = multiply(1, "w_out", options.out_packing, (hidden, w_out, experts.flatten()), weights.flatten())
    return each.view(*experts.shape, each.shape[1]).sum(1) if experts.ndim > 1 else each


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _epilogues(activation: str | None, output: str | None, weigh: str | None, given: tuple[str, ...]) -> Any:
    """Both, and the operands of each. The first is blamed for any that neither has, and each for those it lacks."""
    sources = weighed_epilogues(activation, output, weigh)
    used = [dict(parse_formula(GROUPED, x).operands) for x in sources]
    names = [x for x in (*given, ROUTING_WEIGHT) if "." not in x]
    first = tuple(x for x in names if x in used[0] or x not in used[1])
    return sources, (first, tuple(x for x in names if x in used[1]))
