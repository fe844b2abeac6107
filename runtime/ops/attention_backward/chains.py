"""What a chained kernel takes beside the others' arguments. `attention_backward/chain.cuh` says how it works."""

from typing import Annotated, NamedTuple

from ...core.errors import ArgumentError
from ...core.manifest import Kernel
from ...integers import ceil_div, maximum, minimum
from ...planning.arguments import Address, Int32, OutputIndices, pointer_to
from ...planning.planner import Planner
from ..attention.infer import Checked
from ..attention.schedule import Problem
from ..attention.spec import spec_of

_TERM_FLOATS = 2 * 64 * 64
_L2_BYTES = 40_000_000  # of Q, the output's gradient and the sums, for the heads that are abreast


class Chains(NamedTuple):
    sums: Annotated[Address, pointer_to("float4")]
    words: OutputIndices
    slots: Int32
    abreast: Int32


def chains_for(planner: Planner, kernel: Kernel, call: Checked, problem: Problem, tiles: int) -> Chains:
    """`tiles` are those of one head."""
    (batches, heads, queries, _), (rows, block) = call.q.shape, spec_of(kernel).tile
    slots = queries // block + batches if "cu_seqlens_q" in call.sequences else batches * ceil_div(queries, block)
    if heads * slots >= 2**29:
        raise ArgumentError("q has too many blocks; the limit is 2^29.")
    # A tile should start a block after the one that it follows, and the longest ones not in the last wave.
    blocks = problem.group * ceil_div(
        minimum(problem.queries, problem.window.left + problem.window.right + rows), block
    )
    abreast = ceil_div(2 * planner.sms, maximum(minimum(blocks, ceil_div(problem.keys, rows)), 1))
    in_l2 = _L2_BYTES // maximum(4 * problem.group * problem.queries * problem.columns, 1)
    abreast = maximum(ceil_div(abreast, 2), minimum(2 * abreast, in_l2))
    sums = planner.scratch("sums", (heads * slots * _TERM_FLOATS,), (1,), "fp32")
    return Chains(
        sums, planner.words("passed", 1 + 2 * heads * slots), slots, minimum(abreast, 2**30 // maximum(tiles, 1))
    )


def some_query_may_see_nothing(call: Checked, problem: Problem) -> bool:
    """No tile would write its gradient."""
    queries, (left, right, top_left) = call.q.shape[2], problem.window
    shift = 0 if top_left else call.keys - queries
    outside = not call.keys or shift + right < 0 or queries + shift - left > call.keys
    return bool(call.mask or call.sequences or outside)
