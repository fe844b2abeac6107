"""The numbers of the cost model. `tools/fit_cost_model.py` fits most of them."""

import math
from typing import NamedTuple


class Rates(NamedTuple):
    """Fitted to an H200's times for many tiles and schedules on random shapes. Times are in µs, rates per µs."""

    launch: float = 1.56  # set from the chosen kernels, as in `UnstagedRates`: the quickest estimate tends to be low
    block: float = 0.00201  # to start each
    cold: float = 0.441  # more, where the inputs are too large to be taken for granted in L2
    first_bytes: float = 1.38e5  # of the first stage, into one SM
    multiplies: float = 3.53e6  # for one SM
    shared_bytes: float = 5.83e5  # that one SM reads and writes
    feed_bytes: float = 6.53e5  # that one SM's TMA loads
    l2_bytes: float = 1.63e7  # out of L2, to all SMs
    memory_share: float = 0.875  # of the device's peak bandwidth
    both_halves: float = 0.142  # the extra cost of a line from memory that both halves of L2 want
    latency: float = 0.471  # of a load, which the stages must cover
    remote: float = 0.625  # its extra share where a cluster must release each stage
    issue: float = 0.0866  # of a stage's loads
    paired: float = 0.223  # the share of an operand's loads that are merged with the next block's, outside a cluster
    merged: float = 0.3  # and of the smaller one's, within a GPC, if a cluster leaves them out of its multicast
    queued: float = 0.000531  # for each tile that reads a small operand
    queued_sector: float = 6.39  # the extra cost of that where its rows straddle sectors
    queued_bytes: float = 4.13e5  # of such an operand, from which its lines spread the queue over L2
    iteration: float = 0.00101  # of barriers, where no other warpgroup hides them
    epilogue: float = 0.381
    accumulator: float = 0.00419  # more, for each that a thread has
    turning: float = 0.00172  # and more again where they must be turned round
    box_rows: float = 728  # that one SM's TMA stores
    lone_team: float = 1.33  # how much longer the stores that ping-pong hides take
    staggered: float = 0.3  # the share of an epilogue that falls under the other warpgroup's last iterations
    store_bytes: float = 1.42e6  # out of one SM
    all_store_bytes: float = 5.46e6  # out of all SMs
    narrow_box: float = 0.161  # the extra cost of stores for each further box that a line's width takes
    split_line: float = 0.55  # the extra cost of rows that straddle lines
    split_sector: float = 0.649  # and of rows that straddle sectors
    fed_line: float = 1.61  # the same two, for TMA rather than L2
    fed_sector: float = 3.01
    split_store: float = 0.969
    split_store_line: float = 0.104
    cluster: float = 0.0778
    wide_cluster: float = 0.0118  # more, for one of over 2 blocks
    cluster_sum: float = 0.128  # from a block's last product to the sum of a cluster along K
    cluster_bytes: float = 3.55e4  # of those sums, into one SM
    handover: float = 1.14  # from writing a partial sum to reading it
    spread: float = 1.15  # more, when several finish a strip
    partial_bytes: float = 1.05e5  # through one SM
    all_partial_bytes: float = 6.34e6
    part: float = 0.0273  # for each part of a shared tile
    tails: float = 0.044  # the extra share of the heads' time, since tails load out of step with them
    refill: float = 1.28  # of the pipeline, for each tile whose tail a worker takes
    tail_misses: float = 0.37  # the share of the tails' operands that must come from memory
    sharpness: float = 2.83  # of `_slowest`
    memory_sharpness: float = 3.54  # and of the maximum of the SMs' time and memory's
    # These matter where B goes through registers, and come from races of such kernels.
    fewest_rows: float = 11  # that an instruction costs as much as
    fewest_fp8_rows: float = 25.7
    nibbles: float = 8.4e4  # converted by one SM
    bytes_converted: float = 5.4e4
    under_conversion: float = 0.2  # the share of the products' time that it hides
    few_warpgroups: float = 0.038  # of latency in each stage, for each warpgroup short of three
    splits: float = 3.5e4  # of fp32 elements
    lone_promotion: float = 0.2  # the extra share of fp8's time, where no other warpgroup multiplies while one adds
    # And these from the times of epilogue programs.
    late_bytes: float = 1.5e4  # of operands, that one SM's epilogue loads
    whole_strips: float = 4.0  # more for a shared tile, if its epilogue needs columns together
    slices: float = 2.0  # and for each of a warp's slices but the first
    column_total: float = 0.008  # more for each accumulator, and each reduction into [n]
    # Only the portable kernels pay these.
    lone_warps: float = 0.0  # the extra cost where no second warp on a quarter of the SM hides the first one's waits
    half_lines: float = 0.0  # the extra cost to L2 of stages whose rows have only 64 bytes


RATES = Rates()
# An H100 has five stacks of memory to an H200's six, and its L2 measures slower. These rates are fitted to its times.
SIX_STACKS = 3.6e6  # bytes in a µs, which five do not reach
H100_RATES = Rates(
    launch=1.65,
    l2_bytes=1.27e7,
    latency=0.357,
    remote=1.07,
    paired=0.526,
    merged=0.1,
    queued=0.00108,
    queued_sector=4.66,
    epilogue=0.194,
    turning=0.00669,
    lone_team=1.69,
    staggered=0.134,
    split_line=0.585,
    split_sector=0.296,
    fed_line=2.84,
    cluster=0.122,
    all_partial_bytes=5.87e6,
    part=0.0916,
)
# Grouped products were in neither fit. Their tiles go in an order of their own, and read weights from memory, not L2.
GROUPED_RATES = Rates(staggered=0.0, remote=0.0, paired=0.0, merged=0.0, both_halves=0.403, latency=0.801)
PORTABLE_RATES = Rates(  # fitted in the same way, except shared_bytes and bytes_converted
    launch=1.13,
    staggered=0.0,
    block=0.0,
    first_bytes=math.inf,
    paired=0.0,
    merged=0.0,
    accumulator=0.0,
    turning=0.0,
    box_rows=math.inf,
    split_store_line=0.0,
    tails=0.0,
    queued=0.0,
    narrow_box=0.0,
    memory_sharpness=2.94,
    memory_share=0.866,
    multiplies=2.38e6,
    shared_bytes=2.6e5,
    l2_bytes=1.47e7,
    both_halves=0.0445,
    latency=0.524,
    iteration=0.0115,
    epilogue=0.673,
    store_bytes=4.09e4,
    all_store_bytes=3.84e6,
    split_line=0.353,
    split_sector=1.36,
    split_store=0.162,
    handover=1.19,
    spread=1.72,
    partial_bytes=8.17e4,
    all_partial_bytes=7.08e6,
    tail_misses=0.154,
    sharpness=2.94,
    bytes_converted=6e4,
    late_bytes=math.inf,  # they load all of their operands late, under another block's work
    slices=0.0,
    lone_warps=0.0386,
    half_lines=0.268,
    part=0.046,
    refill=2.12,
)
CHAIN_US = 0.55  # more for a call of several launches, as `capture.py` explains
_WARM_BYTES = 2.5e5  # of inputs, below which a call is likely to find them in L2
GATHER_BYTES = 5.4e4  # that one SM's threads copy in a µs: a quarter of L1's rate. This one is not fitted.


def cold_share(read_bytes: float) -> float:
    return min(1.0, read_bytes / _WARM_BYTES)
