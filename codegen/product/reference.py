"""The outputs of an epilogue in float64, each with the error that rounding can explain, element by element."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.epilogue import INTERLEAVED, MAIN, SCALARS, Statement
from cutlass_codegen.runtime.integers import ceil_div
from cutlass_codegen.runtime.product.spec import Types

from ..checks.calls import poison_for
from ..checks.estimate import FP32, Array, Estimate, Mismatch, namespace, rounded, wide, worst
from ..language.evaluate import Evaluator, constant

_IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf, "logsumexp": -math.inf}
_ROWS_AT_ONCE = 1 << 25  # elements


class Reference:
    """It is given the product's sums some rows at a time. Rows that it is never given are zeros, and never count.

    `shape` is `[..., M, N]`. An operand that goes by row has one axis for `m`. An output with a computed index is
    taken to have been poisoned, and `indexed` has its shape.
    """

    def __init__(
        self,
        types: Types,
        operands: Mapping[str, Any],
        shape: Sequence[int],
        like: Array,
        indexed: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self._types, self._operands, self._shape, self._like = types, operands, tuple(shape), like
        self._program, self._xp = types.formula, namespace(like)
        self._outputs: dict[str, Estimate] = {}
        self._writes: dict[str, Array] = {}  # how many elements have gone to each place
        for name, statement in self._program.outputs.items():
            if statement.kind == "indexed":
                own, start = tuple((indexed or {})[name]), poison_for(types.dtype_of(name))
                self._writes[name] = self._full(own, 0)
            else:
                own = self._shape_of(statement)
                start = _IDENTITIES[statement.reduction] if "m" in statement.reduced_axes else 0.0
            self._outputs[name] = Estimate(self._full(own, start), self._full(own, 0))

    def add(self, sums: Estimate, rows: Array, group: int | None = None) -> None:
        """`sums` is `[..., rows, columns of B]`, and `rows` are their numbers."""
        types, program = self._types, self._program
        if types.format.integer_sums and (types.out, program.text) != ("int32", "acc"):  # the sum becomes fp32
            sums = rounded(sums, "fp32")
        leaves, like = self._leaves(sums, rows, group), sums.value[..., : self._shape[-1]]
        arrays = {name: wide(self._operands[name]) for name, kind in program.operands if kind == "indexed"}
        sixteen_bit = MAIN in program.outputs and DTYPES[types.out].size < 4
        evaluator = Evaluator(like, program, leaves, sixteen_bit, dict(types.operands), arrays)
        with numpy.errstate(all="ignore"):
            for statement in program.statements:
                name, value = statement.name, statement.value
                if statement.kind == "local":
                    exact = evaluator.integers.holds(value)
                    leaves[name] = Estimate(evaluator.exactly(value), None) if exact else evaluator.evaluate(value)
                elif statement.kind == "indexed":
                    where = evaluator.locate(statement.target, tuple(self._writes[name].shape))
                    self._scatter(name, evaluator.spread(evaluator.evaluate(value)), *where)
                else:
                    result = self._keep(statement, evaluator.spread(evaluator.evaluate(value)), rows)
                    if statement.kind == "block":
                        blocks = self._arange(self._shape[-1]) // statement.block
                        leaves[name] = Estimate(*(x[..., blocks] for x in rounded(result, types.dtype_of(name))))

    def expected(self, name: str = MAIN) -> Estimate:
        """With all the axes of `shape`, unless it has a computed index."""
        with numpy.errstate(all="ignore"):
            return rounded(self._outputs[name], self._types.dtype_of(name))

    def worst(self, outputs: Sequence[Array]) -> tuple[Mismatch, str]:
        """The element that uses the most of its tolerance, and its output's name. Its place is as `shape` has it."""
        found = [(Mismatch((0, 0), 0.0, 0.0, 1.0), MAIN)]
        for (name, exact), got in zip(self._outputs.items(), outputs, strict=True):
            got, dtype = got.reshape(exact.value.shape), self._types.dtype_of(name)
            if name in self._writes:  # where several elements meet, any one of them may be left
                exact = exact._replace(value=self._xp.where(self._writes[name] > 1, wide(got), exact.value))
                got, exact = (got[None], Estimate(*(x[None] for x in exact))) if got.ndim < 2 else (got, exact)
            step = max(1, _ROWS_AT_ONCE * got.shape[-2] // max(math.prod(got.shape), 1))
            for start in range(0, got.shape[-2] * bool(math.prod(got.shape)), step):
                rows = ..., slice(start, start + step), slice(None)
                with numpy.errstate(all="ignore"):
                    expected = rounded(Estimate(*(x[rows] for x in exact)), dtype)
                found.append((worst(wide(got[rows]), expected, dtype).moved(-2, start), name))
        return max(reversed(found), key=lambda pair: pair[0].ratio)

    def _leaves(self, sums: Estimate, rows: Array, group: int | None) -> dict[str, Estimate]:
        m, n = self._shape[-2:]
        parts = {"acc": slice(None), "gate": slice(n), "up": slice(n, None)}
        parts |= {term: slice(start, None, 2) for start, term in enumerate(INTERLEAVED)}
        leaves = {term: Estimate(*(x[..., part] for x in sums)) for term, part in parts.items()}
        exact = {"m": rows[:, None], "n": self._arange(n)} | ({} if group is None else {"e": self._arange(1) + group})
        for name, kind in self._program.operands:
            x = self._operands[name]
            if kind in SCALARS:
                exact[name] = constant(self._like, x) if isinstance(x, int | float) else x.reshape(1)
            elif kind == "element":
                exact[name] = self._xp.broadcast_to(x, (*x.shape[:-2], m, n))[..., rows, :]
            elif kind == "row":
                exact[name] = x[..., rows, None]
            elif kind != "indexed":
                exact[name] = x[..., None, :] if kind == "column" else x[group].reshape(-1)
        return leaves | {name: Estimate(wide(x), None) for name, x in exact.items()}

    def _keep(self, statement: Statement, x: Estimate, rows: Array) -> Estimate:
        xp, function, whole = self._xp, statement.reduction, self._outputs[statement.name]
        if statement.kind == "block":
            extra = (*x.value.shape[:-1], -x.value.shape[-1] % statement.block)
            padded = (
                xp.concatenate([y, self._full(extra, z)], -1)
                for y, z in zip(x, (_IDENTITIES[function], 0), strict=True)
            )
            blocks = Estimate(*(y.reshape(*y.shape[:-1], -1, statement.block) for y in padded))
            x = Estimate(*(y[..., 0] for y in _reduced(function, blocks, -1, statement.block)))
        elif "n" in statement.reduced_axes:
            x = _reduced(function, x, -1, self._shape[-1])
        if "m" not in statement.reduced_axes:
            whole.value[..., rows, :], whole.error[..., rows, :] = x
            return x
        # An error that is charged to the earlier rows as well is still a bound.
        both = Estimate(*(xp.concatenate(pair, -2) for pair in zip(whole, x, strict=True)))
        self._outputs[statement.name] = _reduced(function, both, -2, self._shape[-2])
        return x

    def _scatter(self, name: str, x: Estimate, place: Array, inside: Array) -> None:
        xp, writes = self._xp, self._writes[name].reshape(-1)
        place, inside = (xp.broadcast_to(y, x.value.shape) for y in (place, inside))
        for whole, part in zip(self._outputs[name], x, strict=True):
            whole.reshape(-1)[place[inside]] = part[inside]
        writes += xp.bincount(place[inside], minlength=len(writes))

    def _shape_of(self, statement: Statement) -> tuple[int, ...]:
        *batch, m, n = self._shape
        columns = 1 if statement.kind in ("row", "device_scalar") else ceil_div(n, statement.block)
        return (*batch, 1 if "m" in statement.reduced_axes else m, columns)

    def _full(self, shape: tuple[int, ...], value: float) -> Array:
        return self._xp.full(shape, value, dtype=self._xp.float64, device=self._like.device)

    def _arange(self, count: int) -> Array:
        return self._xp.arange(count, device=self._like.device)


def _reduced(function: str, x: Estimate, axis: int, count: int) -> Estimate:
    """Keeps the axis. A kernel adds `count` terms in long runs, whose roundings grow as a square root."""
    xp, roundings = namespace(x.value), FP32 * (8 + math.sqrt(count))
    if function == "sum":
        return Estimate(*(xp.sum(y, axis, keepdims=True) for y in (x.value, x.error + roundings * xp.abs(x.value))))
    peak = (xp.amin if function == "min" else xp.amax)(x.value, axis, keepdims=True)
    error = xp.amax(xp.where(xp.isinf(x.value), 0.0, x.error), axis, keepdims=True)
    if function != "logsumexp":
        return Estimate(peak, error)
    shift = xp.where(xp.isinf(peak), 0.0, peak)
    value = shift + xp.log(xp.sum(xp.exp(x.value - shift), axis, keepdims=True))
    return Estimate(value, error + roundings * (4 + xp.nan_to_num(xp.abs(value), posinf=0.0)))


def described(found: tuple[Mismatch, str], where: str = "") -> tuple[Mismatch, str]:
    """`where` says more of the place, if the mismatch is in the main output."""
    mismatch, name = found
    return mismatch, where if name == MAIN else f" of {name}"
