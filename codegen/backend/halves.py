"""A layer whose result is split in two along its channels. An epilogue has the halves side by side: `gate` and `up`."""

import operator
import re
from typing import Any, NamedTuple

from torch.fx import Node

from .layers import aten
from .values import RESHAPES, Value, leaving, operands_of, same

SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


class _Reshape(NamedTuple):
    """As much of a node as is needed to copy it."""

    target: Any
    args: tuple[Any, ...]
    meta: dict[str, Any]


def halved(values: dict[Node, Value], split: Node) -> dict[Node, Value] | None:
    """The region with this split and its halves, each of which repeats all that came before it."""
    if split.target not in SPLITS or not (whole := values.get(split.args[0])):
        return None
    halves, items = split.meta["val"], {x.args[1]: x for x in split.users if x.target is operator.getitem}
    axis = (*split.args, split.kwargs.get("dim", 0))[2] % halves[0].ndim
    even = len(halves) == len(items) == len(split.users) == 2 and same(halves[0].shape, halves[1].shape)
    closed = leaving(values | {split: whole}) == [split]
    plain = all(x.target in RESHAPES for x in whole.views) and not any(x.reduced for x in values.values())
    if not (even and closed and plain and axis == whole.channels and isinstance(width := halves[0].shape[axis], int)):
        return None
    views = tuple(
        _Reshape(x.target, (None, [*x.args[1][:-1], width]), {"val": x.meta["val"][..., :width]}) for x in whole.views
    )
    found = dict.fromkeys([*values, split], Value("", whole.channels))
    for half, name in enumerate(("gate", "up")):
        operands = [x._replace(name=f"{x.name}_{name}", half=half) if "n" in x.kind else x for x in operands_of(values)]
        names = {x.name: f"{x.name}_{name}" for x in values.values()} | {"acc": name}
        names |= {x.name: y.name for x, y in zip(operands_of(values), operands, strict=True)}
        statements = "; ".join(x.statement for x in values.values() if x.statement)
        found[items[half]] = Value(names[whole.name], whole.channels, views, _renamed(statements, names), (*operands,))
    return found


def _renamed(text: str, names: dict[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)
