"""The work that follows a layer in a graph, written as an epilogue program."""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cutlass_codegen.runtime.dtypes import dtype_name

from .halves import SPLITS, halved
from .layers import FLOATS, Layer, aten
from .values import (
    ALIASES,
    AS_STORED,
    CONVERT,
    RESHAPES,
    VIEWS,
    Operand,
    Output,
    Value,
    leaving,
    operands_of,
    output_of,
    same,
)

_FUNCTIONS = ("relu", "sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "erf", "abs", "sin", "cos")
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_POINTWISE = {getattr(aten, name): f"{name}({{}})" for name in _FUNCTIONS}
_POINTWISE |= {getattr(aten, name): f"{{}} {sign} {{}}" for name, sign in _OPERATORS.items()}
_POINTWISE |= {aten.neg: "-{}", aten.reciprocal: "1 / {}", aten.where: "where({}, {}, {})"}
_POINTWISE |= dict.fromkeys((aten.maximum, aten.clamp_min), "max({}, {})")
_POINTWISE |= dict.fromkeys((aten.minimum, aten.clamp_max), "min({}, {})")
_REDUCTIONS = {aten.sum.dim_IntList: "sum", aten.mean.dim: "sum", aten.amax.default: "max", aten.amin.default: "min"}
_OWN_KERNELS = (aten.mm, aten.bmm, aten.addmm, aten.convolution, aten.convolution_backward)
_MOST_STEPS, _MOST_MATRICES, _DEEPEST = 24, 3, 8


class Term(NamedTuple):
    text: str
    operands: tuple[Operand, ...] = ()


class Region:
    """`values` are in the graph's order, and any first few of them can be one epilogue."""

    def __init__(self, start: Node, layer: Layer) -> None:
        self._layer, self._later, self._operands = layer, _descendants(start), dict[Any, Operand]()
        self.values = {start: Value("acc", layer.channels)}
        if layer.bias:
            kind = "n" if start.target is aten.convolution.default else self._kind(layer.bias, start, layer.channels)
            bias = Operand("bias", layer.bias, kind, -1)
            self.values[start] = Value("v0", layer.channels, (), f"v0 = acc + bias[{kind}]", (bias,))
        self._whole: dict[Node, Value] = {}  # as they were, if they have been halved
        for node in (x for x in start.graph.nodes if x in self._later and x not in self.values):
            steps = sum(bool(x.statement) for x in self.values.values())
            if not self._whole and (halves := halved(self.values, node)):
                self._whole, self.values = self.values, halves
            elif steps < _MOST_STEPS and (value := self._value(node)):
                self.values[node] = value

    def cuts(self) -> Iterator[dict[Node, Value]]:
        """The choices of epilogue, from the one that leaves the least traffic to the layer alone."""
        whole = self._prefixes(self._whole or self.values, 1)
        halves = self._prefixes(self.values, len(self._whole) + 3) if self._whole else []
        yield from (x for x in halves if _traffic(x) / 2 < _traffic(whole[0]))
        yield from whole

    def _prefixes(self, values: dict[Node, Value], least: int) -> list[dict[Node, Value]]:
        parts = [dict([*values.items()][:count]) for count in range(len(values), least - 1, -1)]
        parts = [x for x in parts if sum(y.kind == "m, n" for y in operands_of(x)) <= _MOST_MATRICES]
        parts = [x for x in parts if not self._layer.grouped or _may_be_cleared(x)]
        return [x for x in sorted(parts, key=_traffic) if _traffic(x) < math.inf]

    def _value(self, node: Node) -> Value | None:
        inside = [x for x in node.all_input_nodes if x in self.values]
        if not inside or not isinstance(result := node.meta.get("val"), torch.Tensor):
            return None
        own, source = self.values[inside[0]], inside[0].meta["val"]
        plain = Value(own.name, own.channels, own.views)
        if any(self.values[x].reduced for x in inside):
            return None
        if node.target in VIEWS:
            channels = _channels_after(node, own.channels)
            return None if channels is None else Value(own.name, channels, (*own.views, node))
        name = f"v{len(self.values)}"
        if AS_STORED in node.meta:
            return plain._replace(name=name, statement=f"{name} = round_{dtype_name(source.dtype)}({own.name})")
        if node.target in ALIASES:
            keeps = node.kwargs.get("memory_format", torch.preserve_format) == torch.preserve_format
            return plain if keeps and result.dtype in FLOATS else None
        if node.target in _REDUCTIONS:
            return self._reduction(node, name, plain, source)
        alike = all(same(x.meta["val"].shape, result.shape) and self.values[x].channels == own.channels for x in inside)
        if not (alike and (term := self._applied(node, node, own.channels))):
            return None
        return plain._replace(name=name, statement=f"{name} = {term.text}", operands=term.operands)

    def _applied(self, node: Node, user: Node, channels: int, depth: int = 0) -> Term | None:
        """A pointwise operator, which is `user` or a part of what that takes."""
        if not (form := _form_of(node)):
            return None
        terms = [found for x in node.args if (found := self._term(x, user, channels, depth))]
        operands = tuple(x for term in terms for x in term.operands)
        return Term(form.format(*(x.text for x in terms)), operands) if len(terms) == len(node.args) else None

    def _reduction(self, node: Node, name: str, value: Value, source: Any) -> Value | None:
        axes, result = {x % source.ndim for x in (node.args[1:] or [()])[0] or ()}, node.meta["val"]
        by_column = axes == {*range(source.ndim)} - {value.channels} and not self._layer.batched
        count = math.prod(source.shape[x] for x in axes)
        shaped = sum(not isinstance(x, int) for x in result.shape) <= 1 and result.dtype in FLOATS
        mean = node.target is aten.mean.dim
        if not (shaped and (by_column or axes == {value.channels})) or (mean and not isinstance(count, int)):
            return None
        index, term = "n" if by_column else "m", value.name + f" / {count}" * mean
        return Value(name, 0, (), f"{name}[{index}] = {_REDUCTIONS[node.target]}({term})", reduced=index)

    def _term(self, x: Any, user: Node, channels: int, depth: int) -> Term | None:
        if isinstance(x, Node) and x.target is aten.full.default and x.meta["val"].dtype in FLOATS:
            x = x.args[1] if _is_literal(x.args[1]) else x
        if not isinstance(x, Node):
            return Term(f"({x!r})" if x < 0 else repr(x)) if _is_literal(x) else None
        if x in self.values:
            return Term(self.values[x].name)
        while x.target is CONVERT and x.meta["val"].dtype == torch.float32 and x.args[0].meta["val"].dtype in FLOATS:
            x = x.args[0]
        given = x.meta.get("val")
        if x in self._later or not isinstance(given, torch.Tensor) or given.dtype not in (*FLOATS, torch.bool):
            return None
        if given.device != user.meta["val"].device or not (kind := self._kind(x, user, channels)):
            return None
        # A matrix that Inductor would compute only for us is computed here, as an activation's slope is.
        ours = all(y in self._later or (depth and _form_of(y)) for y in _users_of(x))
        if kind == "m, n" and ours and depth < _DEEPEST and (term := self._applied(x, user, channels, depth + 1)):
            return term._replace(text=f"({term.text})")
        key = x, kind, channels - user.meta["val"].ndim
        operand = self._operands.setdefault(key, Operand(f"x{len(self._operands)}", *key))
        return Term(f"{operand.name}[{kind}]", (operand,))

    @staticmethod
    def _kind(x: Node, user: Node, channels: int) -> str:
        """Nothing for one that is broadcast in any other way."""
        shape, given = [*user.meta["val"].shape], x.meta["val"].shape
        given, ones = [*[1] * (len(shape) - len(given)), *given], [1] * len(shape)
        column, row = [*ones], [*shape]
        column[channels], row[channels] = shape[channels], 1
        kinds = {"()": ones, "n": column, "m": row, "m, n": shape}
        return next((kind for kind, wanted in kinds.items() if same(given, wanted)), "")


def _traffic(values: dict[Node, Value]) -> float:
    """In bytes for each element. A result that Inductor takes up is read and written once more."""
    stored: dict[Output, bool] = {}
    for node in (x for x in leaving(values) if not values[x].reduced):
        key = output_of(node, values)
        stored[key] = stored.get(key, False) or any(_is_inductors(x) for x in node.users if x not in values)
    if any(x.dtype not in FLOATS for x in stored):
        return math.inf
    return float(sum(x.dtype.itemsize * (1 + 2 * again) for x, again in stored.items()))


def _may_be_cleared(values: dict[Node, Value]) -> bool:
    """Whether zeros will do in rows that torch leaves undefined. A model may mask those, and count on what follows."""
    zero, other = set[Node](), set[Node]()
    for node in values:
        packet, taken = getattr(node.target, "overloadpacket", None), [x for x in node.all_input_nodes if x in values]
        if packet is aten.where:
            constants = [x.args[1] for x in node.args[1:] if x.target is aten.full.default]
            (zero if constants == [0] and not other & {*taken} else other).add(node)
        elif node.target in (*VIEWS, *ALIASES, *SPLITS, operator.getitem) or packet is aten.div:
            (zero if node.args[0] in zero else other if (zero | other) & {*taken} else set()).add(node)
        elif (zero | other) & {*taken}:
            (zero if packet is aten.mul and zero & {*taken} else other).add(node)
    return not other & {*leaving(values)}


def _is_literal(x: Any) -> bool:
    return type(x) in (int, float) and abs(x) <= torch.finfo(torch.float32).max


def _form_of(node: Node) -> str | None:
    packet, result = getattr(node.target, "overloadpacket", None), node.meta.get("val")
    if not isinstance(result, torch.Tensor) or result.dtype not in (*FLOATS, torch.bool) or node.kwargs:
        return None
    form = _POINTWISE.get(aten.maximum if packet is aten.add and result.dtype == torch.bool else packet)  # an "or"
    return form if form and len(node.args) == form.count("{}") else None


def _users_of(node: Node) -> list[Node]:
    """Through conversions."""
    return [x for user in node.users for x in (_users_of(user) if user.target is CONVERT else [user])]


def _is_inductors(node: Node) -> bool:
    if node.target in (*VIEWS, aten.expand.default):
        return any(map(_is_inductors, node.users))
    custom = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    return not (node.op == "output" or custom or getattr(node.target, "overloadpacket", None) in _OWN_KERNELS)


def _channels_after(view: Node, channels: int) -> int | None:
    """None if the view would mix the channels up with other axes, or put the rows in another order."""
    before, after = view.args[0].meta["val"].shape, view.meta["val"].shape
    if view.target in RESHAPES:
        return len(after) - 1 if channels == len(before) - 1 and same(before[-1:], after[-1:]) else None
    order = [axis % len(before) for axis in view.args[1]]
    rows = [axis for axis in order if axis != channels]
    return order.index(channels) if rows == sorted(rows) else None


def _descendants(node: Node) -> set[Node]:
    found, waiting = set[Node](), [node]
    while waiting:
        waiting += (new := waiting.pop().users.keys() - found)
        found |= new
    return found
