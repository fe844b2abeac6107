"""Random attention problems on the GPU, and the float64 comparison."""

from runtime import epilogue
from runtime.dtypes import dtype_name
from runtime.ops.attention.infer import window_of
from runtime.ops.attention.spec import SCORE

from . import reference
from .gpu import GUARD, poisoned, randn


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


def check(jit, q, k, v, sms=None, **options):
    out, buffer = poisoned(*q.shape[:3], v.shape[3])
    _, lse = jit.attention(q, k, v, out=out, return_lse=True, sms=sms, **options)
    assert_attends(out, q, k, v, lse, **options)
    assert buffer[:GUARD].isnan().all()
    assert buffer[-GUARD:].isnan().all()


def paged(torch, k, v, page):
    """Pools whose spare pages hold NaN, and the table."""
    batch, heads, keys, d = k.shape
    table = torch.randperm(2 * batch * keys // page, device="cuda")[::2].view(batch, -1)
    pools = [poisoned(2 * table.numel(), heads, page, d, dtype=dtype_name(k.dtype))[0] for _ in "kv"]
    for pool, x in zip(pools, (k, v), strict=True):
        pool.view(torch.uint8)[table] = x.view(torch.uint8).unflatten(2, (-1, page)).transpose(1, 2)
    return *pools, table
