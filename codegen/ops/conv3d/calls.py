"""The calls on which the kernels for volumes are checked."""

from collections.abc import Callable, Iterator
from typing import Any

from cutlass_codegen.runtime.integers import ceil_div, round_up

from ...checks.calls import Call, Case, shape_text
from ...product import calls as product
from ..conv2d import calls as images

_KEYS = ("batch", "depth", *images.KEYS[1:])


def awkward_cases(call: Callable[..., Call], spec: dict[str, Any], sms: int) -> Iterator[Case]:
    """Tiny; each way of loading; few tiles with a long K; groups; and over two tiles for each SM."""
    (m, n, _), formula = spec["tile"], product.formula_of(spec)
    groups, filters = 1 if formula.b_parts > 1 else 3, round_up(24, formula.span * formula.sums)
    volumes = ceil_div(2 * sms * m, 1000)
    for sizes in (
        (1, 2, 2, 3, 1, 2, 3, 1, 1),
        (2, 7, 11, 9, 3, n + 2, 5, 2, 1),
        (3, 2, 5, 13, 72, n + 16, 1, 1, 1),
        (1, 3, 4, 5, 320, n + 16, 3, 1, 1),
        (2, 5, 7, 6, 64 * groups, filters * groups, 2, 2, groups),
        (volumes, 9, 11, 10, 24, 16, 3, 1, 1),
        (volumes, 10, 9, 11, 64, 16, 3, 1, 1),
    ):
        shape = dict(zip(_KEYS, sizes, strict=True))
        shape |= {"size": 1, "stride": 1, "groups": 1} if spec.get("pointwise") else {}
        shape["filters"] = product.whole_columns(spec, shape["filters"])
        yield Case(shape_text(shape), call(spec, shape))
