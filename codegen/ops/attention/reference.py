"""Attention, a few heads or rows at a time, so that the scores fit in memory."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.epilogue import Epilogue
from cutlass_codegen.runtime.formats import Format
from cutlass_codegen.runtime.ops.attention.dropout import SEED_BITS, halves
from cutlass_codegen.runtime.ops.attention.infer import result_dtype, window_of
from cutlass_codegen.runtime.ops.attention.schedule import Window
from cutlass_codegen.runtime.ops.attention.spec import SCORE

from ...checks.estimate import FP32, ROUNDING, Array, Estimate, Mismatch, namespace, product, rounded, wide, worst
from ...checks.inputs import Values
from ...language.evaluate import Evaluator, constant

_SCORES_AT_ONCE = 1 << 26
_WORD = 2**32 - 1


@dataclass(frozen=True)
class Attention:
    """The arrays are `[batch, head, position, column]`, and are widened to float64 as they are needed."""

    q: Array
    k: Array
    v: Array
    dtype: str  # of Q
    window: Window
    scale: float | None
    score: Epilogue
    operands: Mapping[str, Array]
    kv_lengths: Sequence[int] | None = None
    sinks: Array | None = None
    mask: Array | None = None
    dropout: tuple[float, int] | None = None  # its chance and its seed

    @property
    def scale_value(self) -> float:
        return float(numpy.float32(self.q.shape[3] ** -0.5 if self.scale is None else self.scale))

    def keys_of(self, batch: int) -> int:
        return int(self.k.shape[2] if self.kv_lengths is None else self.kv_lengths[batch])

    def worst(self, out: Array, lse: Array | None = None) -> tuple[Mismatch, str]:
        """The element that uses the most of its tolerance, and the name of its array."""
        batches, heads, queries, _ = self.q.shape
        rows = max(1, min(queries, _SCORES_AT_ONCE // max(self.k.shape[2], 1)))
        step = max(1, _SCORES_AT_ONCE // (max(rows, self.k.shape[3]) * max(self.k.shape[2], 1)))
        found = []
        for batch, head, row in itertools.product(range(batches), range(0, heads, step), range(0, queries, rows)):
            at = batch, slice(head, head + step), slice(row, row + rows)
            arrays = zip(
                ("out", "lse"), (out, lse), self.expected(*at), (result_dtype(self.dtype), "fp32"), strict=True
            )
            for name, got, expected, dtype in arrays:
                if got is not None:
                    x = worst(wide(got[at]), expected, dtype)
                    found.append((x._replace(at=(batch, head + x.at[0], row + x.at[1], *x.at[2:])), name))
        return max(found, key=lambda pair: pair[0].ratio)

    def expected(self, batch: int, heads: slice, rows: slice) -> tuple[Estimate, Estimate]:
        """The output and the log-sum-exp."""
        xp, keys = namespace(self.q), self.keys_of(batch)
        (scores, slack), _, kept = self.scores(batch, heads, rows)
        v, form = self._of_heads(self.v, batch, heads), Format.of(self.dtype, self.dtype)
        with numpy.errstate(all="ignore"):
            if self.sinks is not None:  # one more key, whose value is zeros
                sink = xp.broadcast_to(wide(self.sinks)[heads, None, None], (*scores.shape[:2], 1))
                slack = xp.concatenate([xp.broadcast_to(slack, scores.shape), xp.zeros_like(sink)], -1)
                zeros = xp.zeros((len(v), 1, v.shape[2]), dtype=v.dtype, device=v.device)
                scores, v = xp.concatenate([scores, sink], -1), xp.concatenate([v, zeros], 1)
                kept = xp.concatenate([kept, xp.zeros_like(sink)], -1) if self.dropout else kept
            peak = xp.nan_to_num(xp.amax(scores, -1), neginf=0.0) if scores.shape[-1] else scores.sum(-1)
            weights = xp.exp(scores - peak[..., None])
            total = weights.sum(-1)
            divisor = xp.where(total == 0, 1.0, total)[..., None]
            weights = weights / divisor

            # An error in an exponent moves its weight in proportion, and the smallest weights underflow in 16 bits.
            slack = xp.where(weights > 0, (slack + 8 * FP32 * (1 + xp.abs(scores))) * weights, 0.0)
            relative, absolute = ROUNDING["fp16" if form.size == 1 else self.dtype]
            shift, lse = slack.sum(-1), peak + xp.log(total)
            slack, weights = kept * slack, kept * weights
            out = weights @ v
            moved = slack + FP32 * (4 + math.sqrt(keys)) * weights + xp.minimum(weights, kept * absolute / divisor)
            # Weights are rounded to 16 bits independently, unless they are alike. Then they move the result as one.
            spread = 4 * xp.sqrt((weights * weights) @ (v * v)) + xp.abs(out)
            error = moved @ xp.abs(v) + relative * xp.minimum(spread, weights @ xp.abs(v))
            error = error + shift[..., None] * xp.abs(out)
            lse_error = shift + FP32 * (32 + math.sqrt(keys) + 8 * xp.nan_to_num(xp.abs(lse), posinf=0.0))
            return rounded(Estimate(out, error), result_dtype(self.dtype)), Estimate(lse, lse_error)

    def scores(self, batch: int, heads: slice, rows: slice) -> tuple[Estimate, dict[str, Estimate], Array]:
        """The scores, which are -inf where hidden; all that their expression reads; and what dropout multiplies by."""
        xp, (_, count, queries, _), keys = namespace(self.q), self.q.shape, self.keys_of(batch)
        h, i, j = (xp.arange(extent, device=self.q.device) for extent in (count, queries, keys))
        places = {"b": batch, "h": h[heads, None, None], "i": i[None, rows, None], "j": j[None, None, :]}
        q, k = wide(self.q[batch, heads, rows]), self._of_heads(self.k, batch, heads)
        with numpy.errstate(all="ignore"):
            leaves = self._leaves(products := product(q, k.mT, Format.of(self.dtype, self.dtype)), places, keys)
            scores, slack = Evaluator(products.value, self.score, leaves).evaluate(self.score.tree)
        after = places["j"] - places["i"] - (0 if self.window.top_left else keys - queries)
        scores = xp.where((after >= -self.window.left) & (after <= self.window.right), scores, -math.inf)
        if self.mask is not None:
            seen = xp.broadcast_to(self.mask, (*self.q.shape[:3], self.k.shape[2]))[batch, heads, rows, :keys]
            scores = xp.where(seen != 0, scores, -math.inf)
        return Estimate(scores, slack), leaves, _kept(*self.dropout, places.values()) if self.dropout else 1.0

    def _of_heads(self, x: Array, batch: int, heads: slice) -> Array:
        own = namespace(x).arange(self.q.shape[1], device=x.device)[heads] // (self.q.shape[1] // x.shape[1])
        return wide(x[batch, :, : self.keys_of(batch)][own])

    def _leaves(self, products: Estimate, places: Mapping[str, Array], keys: int) -> dict[str, Estimate]:
        like = products.value
        scale = constant(like, self.scale_value)
        numbers = {"b": places["b"], "q_len": self.q.shape[2], "kv_len": keys, "inf": math.inf}
        exact = {axis: wide(places[axis]) for axis in "hij"} | {x: constant(like, y) for x, y in numbers.items()}
        extents = dict(zip("bhij", (*self.q.shape[:3], self.k.shape[2]), strict=True))
        for name, kind in self.score.operands:
            if kind in ("scalar", "device_scalar"):
                exact[name] = constant(like, self.operands[name])
            else:
                whole = namespace(like).broadcast_to(self.operands[name], tuple(extents[axis] for axis in kind))
                exact[name] = wide(whole[tuple(places[axis] for axis in kind)])
        leaves = {name: Estimate(value, None) for name, value in exact.items()}
        leaves["s"] = Estimate(like * scale, products.error * abs(scale))
        return leaves


def _kept(chance: float, seed: int, places: Iterable[Array]) -> Array:
    """The hash of `dropout.cuh`, in int64, whose products wrap round and keep their low bits."""

    def mixed(x: Array) -> Array:
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ x >> shift) * multiplier & _WORD
        return x ^ x >> 16

    half, (low, high) = 2**SEED_BITS, halves(seed)
    hashed = mixed(low)
    for index in (high, *places):
        hashed = mixed(hashed + (index + 1) * 0x9E3779B9 & _WORD)
    threshold = round(chance * half)
    return wide(hashed >> 32 - SEED_BITS >= threshold) * (half / max(half - threshold, 1))


def problem_of(values: Values) -> Attention:
    (q, k, v), spec, options = values.arrays, values.call.spec, values.call.options
    window, score = window_of(options["causal"], options.get("window")), epilogue.parse(spec["score"], SCORE)
    lengths = [int(length) for length in values.operands["kv_lengths"]] if "kv_lengths" in values.operands else None
    options_by_name = (None if x in dict(score.operands) else values.operands.get(x) for x in ("sinks", "mask"))
    dropout = (options["dropout"], options["seed"]) if "dropout" in spec else None
    given = spec["dtype"], window, options.get("scale"), score, values.operands, lengths
    return Attention(q, k, v, *given, next(options_by_name), next(options_by_name), dropout)


def compare(values: Values) -> tuple[Mismatch, str]:
    (mismatch, output), spec = problem_of(values).worst(*values.outputs), values.call.spec
    return mismatch, f" of {output}" + (f", in tile {mismatch.at[2] // spec['tile'][0]}" if "tile" in spec else "")
