"""Attention's gradients in float64, a head at a time, with the error that rounding can explain."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy

from cutlass_codegen.runtime.epilogue import MAIN, Node, Statement
from cutlass_codegen.runtime.epilogue.adjoints import ZERO, Forward, Sweep
from cutlass_codegen.runtime.epilogue.program import Epilogue
from cutlass_codegen.runtime.epilogue.tape import Names

from ...checks.estimate import FP32, ROUNDING, Array, Estimate, Mismatch, namespace, product, rounded, wide, worst
from ...checks.inputs import Values
from ...language.evaluate import Evaluator
from ..attention.reference import Attention, problem_of

_FLUSHED = 2.0**-126  # a smaller weight is 0
_INCOMING = "_gradient"  # which no operand can be called


class Gradients:
    """Of `problem`, whose results were stored as `out` and `lse`. Those are inputs, and are taken as exact."""

    def __init__(self, problem: Attention, dout: Array, out: Array, lse: Array, dlse: Array | None = None) -> None:
        self._problem, self._dout, self._lse, self._xp = problem, dout, wide(lse), namespace(dout)
        terms = wide(dout) * wide(out)
        self._means = Estimate(terms.sum(-1) - (0 if dlse is None else wide(dlse)), 16 * FP32 * abs(terms).sum(-1))

    def expected(self, wanted: Collection[str]) -> Iterator[tuple[str, tuple[int, ...], Estimate]]:
        """A part at a time: its array's name, its batch and head there, and its elements."""
        problem, operands = self._problem, [name for name in wanted if name not in ("q", "k", "v", "sinks")]
        for batch, head in itertools.product(*map(range, problem.k.shape[:2])):
            parts = self._of_kv_head(batch, head, operands)
            yield from ((name, (batch, own), x) for name, own, x in parts if name in wanted)
        if problem.sinks is not None and "sinks" in wanted:
            weights = self._xp.exp(wide(problem.sinks)[:, None] - self._lse)
            error = weights * (self._means.error + 64 * FP32 * (1 + abs(self._lse)) * abs(self._means.value))
            yield "sinks", (), Estimate(-(weights * self._means.value).sum((0, 2)), error.sum((0, 2)))

    def _of_kv_head(self, batch: int, kv_head: int, operands: Sequence[str]) -> Iterator[tuple[str, int, Estimate]]:
        problem, xp = self._problem, self._xp
        group, keys = problem.q.shape[1] // problem.k.shape[1], problem.keys_of(batch)
        k, v = (wide(x[batch, kv_head, :keys]) for x in (problem.k, problem.v))
        dk, dv = (Estimate(*(xp.zeros_like(wide(x[batch, kv_head])) for _ in range(2))) for x in (problem.k, problem.v))
        for head in range(kv_head * group, (kv_head + 1) * group):
            q, dout = wide(problem.q[batch, head]), wide(self._dout[batch, head])
            with numpy.errstate(all="ignore"):
                weights, slopes, *others = self._between(batch, head, product(dout, v.mT), operands)
            yield "q", head, self._multiplied(slopes, k * problem.scale_value)
            for total, term in (
                (dk, self._multiplied(Estimate(*(x.mT for x in slopes)), q * problem.scale_value)),
                (dv, self._multiplied(Estimate(*(x.mT for x in weights)), dout)),
            ):
                total.value[:keys] += term.value
                total.error[:keys] += term.error
            for name, (value, error) in zip(operands, others, strict=True):
                kind, error = dict(problem.score.operands)[name], error + 64 * FP32 * abs(value)
                beyond = xp.zeros((len(q), problem.k.shape[2] - keys), dtype=q.dtype, device=q.device)
                parts = (xp.concatenate([x, beyond], -1) if "j" in kind else x.sum(-1) for x in (value, error))
                yield name, head, Estimate(*parts)
        yield from (("k", kv_head, dk), ("v", kv_head, dv))

    def _between(self, batch: int, head: int, of_weights: Estimate, operands: Sequence[str]) -> list[Estimate]:
        """The weights after dropout, and the gradients of `s` and of each operand."""
        problem, xp, at = self._problem, self._xp, (batch, slice(head, head + 1), slice(None))
        (scores, slack), leaves, kept = problem.scores(*at)
        lse, (mean, mean_error) = self._lse[batch, head, :, None], (x[batch, head, :, None] for x in self._means)
        seen = scores > -math.inf
        weights = xp.where(seen, xp.exp(scores - lse), 0.0)
        drift = xp.where(seen, (slack + 8 * FP32 * (2 + abs(scores) + abs(lse))) * weights + _FLUSHED, 0.0)
        excess = kept * of_weights.value - mean
        error = drift * abs(excess) + weights * (kept * of_weights.error + mean_error + 4 * FP32 * abs(mean))
        leaves[_INCOMING] = Estimate(weights * excess, error)

        tape, kinds = Forward(problem.score), dict(problem.score.operands)
        roots = [Node("term", text="s"), *(Node(kinds[x], text=x) for x in operands)]
        sweep = Sweep(tape, {MAIN: _INCOMING}, roots, Names(()), lambda x: x, lambda call: ())
        results = [Statement(Node("element", text=MAIN), sweep.gradient(x) or ZERO) for x in roots]
        program = Epilogue(tuple(tape.tape.written(results, {}, leaves)))
        evaluator, found = Evaluator(weights, program, leaves), [Estimate((kept * weights)[0], (kept * drift)[0])]
        for statement in program.statements:
            leaves[statement.name] = x = evaluator.evaluate(statement.value)
            if statement.kind != "local":
                found.append(Estimate(*(xp.where(weights > 0, y, 0.0)[0] for y in evaluator.spread(x))))
        return found

    def _multiplied(self, left: Estimate, right: Array) -> Estimate:
        """`left` is rounded to 16 bits first, and its elements independently."""
        xp, (relative, absolute), size = self._xp, ROUNDING[self._problem.dtype], abs(left.value)
        value, error = product(left.value, right)
        spread = xp.minimum(5 * xp.sqrt((size * size) @ (right * right)) + abs(value), size @ abs(right))
        return Estimate(value, error + relative * spread + (left.error + xp.clip(size, 0, absolute)) @ abs(right))


def forward_results(values: Values) -> dict[str, numpy.ndarray]:
    problem = problem_of(values._replace(arrays=values.arrays[1:4]))
    results = {name: numpy.empty(values.call.arrays[name].shape, numpy.float32) for name in ("result", "lse")}
    for batch, head in numpy.ndindex(*problem.q.shape[:2]):
        for array, (x, _) in zip(
            results.values(), problem.expected(batch, slice(head, head + 1), slice(None)), strict=True
        ):
            array[batch, head] = x[0] if isinstance(x, numpy.ndarray) else x[0].cpu()
    return results


def compare(values: Values) -> tuple[Mismatch, str]:
    dout, q, k, v, out, lse = values.arrays
    problem, found = problem_of(values._replace(arrays=[q, k, v])), []
    given = dict(zip(values.call.options["wanted"], values.outputs, strict=True))
    for name, at, expected in Gradients(problem, dout, out, lse).expected(given):
        dtype = problem.dtype if name in ("q", "k", "v") else "fp32"
        x = worst(wide(given[name][at]), rounded(expected, dtype), dtype)
        found.append((x._replace(at=(*at, *x.at)), f" of the gradient of {name}"))
    return max(found, key=lambda pair: pair[0].ratio)
