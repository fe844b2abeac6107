"""Random attention problems on the GPU, and the float64 comparison."""

from runtime import epilogue
from runtime.dtypes import dtype_name
from runtime.ops.attention.infer import window_of
from runtime.ops.attention.spec import SCORE

from . import reference
from .gpu import randn


def qkv(batch, heads, queries, keys, d=64, group=1, dtype="bf16"):
    q = randn(batch, heads, queries, d, dtype=dtype)
    return q, *(randn(batch, heads // group, keys, d, dtype=dtype) for _ in "kv")


def assert_attends(out, q, k, v, lse=None, causal=False, window=None, scale=None, score=None, lengths=None, **operands):
    """Everything is `[batch, head, position, column]`."""
    formula, reach = epilogue.parse(score, SCORE), window_of(causal, window)
    assert out.shape == (*q.shape[:3], v.shape[3])
    named = (None if name in dict(formula.operands) else operands.get(name) for name in ("sinks", "mask"))
    problem = reference.Attention(q, k, v, dtype_name(q.dtype), reach, scale, formula, operands, lengths, *named)
    worst, name = problem.worst(out, lse)
    assert worst.ratio <= 1, f"{name} of {list(q.shape)} against {list(k.shape)}: {worst}"
