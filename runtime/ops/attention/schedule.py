"""Divides attention among the SMs. `attention/scheduler.hpp` carries the division out."""

from typing import NamedTuple

from ...core.archs import HOPPER_SKELETON
from ...integers import bucket, ceil_div, maximum, minimum
from ...planning.arguments import Int32
from ...tracing import where

UNBOUNDED = 2**30
SLOTS_PER_WORKER = 4  # of partial results; the device's own division of a ragged batch relies on this
_SECTION_BYTES = 20_000_000  # each half of L2 keeps its own copy of what both read
_SECTION_TRAFFIC = 16_000_000  # counting the queries and the results
_LEAST_CHUNK = 4


class Window(NamedTuple):
    """A query sees the keys from `left` before its own position to `right` after it."""

    left: Int32
    right: Int32
    top_left: Int32  # the first query is level with the first key, rather than the last with the last


class Problem(NamedTuple):
    batches: int
    heads: int
    group: int  # query heads for each head of K and V
    queries: int  # of a sequence; the mean of a packed batch
    keys: int
    columns: int  # of K and V together
    window: Window
    ragged: bool  # the lengths are on the device
    page: int  # its keys, or 0 if there are no pages
    may_pack: bool = True  # a tile may hold several heads, which it cannot if they are one head repeated
    kv_size: int = 2  # the bytes of an element of K or V
    masked: bool = False
    may_cut: bool = True  # a tile, along the keys

    @property
    def head_bytes(self) -> int:
        """Of one head of K and V."""
        return self.kv_size * self.keys * self.columns

    @property
    def head_traffic(self) -> int:
        """The same, with its group's queries and results."""
        return self.head_bytes + 2 * self.group * self.queries * self.columns

    def bucket(self) -> "Problem":
        batches, queries, keys = bucket(self.batches, 1, 5), bucket(self.queries, 64, 5), bucket(self.keys, 16, 4)
        return self._replace(batches=batches, queries=queries, keys=keys)


class Tiling(NamedTuple):
    tile: tuple[int, int]  # queries by keys
    skeleton: str = HOPPER_SKELETON
    resident: int = 1  # the blocks that share an SM


class Strategy(NamedTuple):
    """How to divide any problem of a bucket. `divide` turns it into numbers for one of them."""

    us: float  # the estimate
    pack: int  # the heads of a tile
    uneven: bool  # some tiles see more keys than others
    # The tiles of the last wave are cut along the keys, and those of this many whole waves before it.
    cut_waves: int = 0
    parts: int = 1  # of each of those tiles. If 0, as many as make `pieces` in all.
    pieces: int = 0
    in_turn: bool = False
    memory_bound: bool = False


class Division(NamedTuple):
    workers: int
    pack: int
    head_tiles: int
    tile_queries: int
    section: int
    whole_tiles: int
    splits: int
    chunk: int
    tiles: int
    ragged: bool
    in_turn: bool = False  # its pieces are even, and so short that drawing their tickets would hold them up

    @property
    def slots(self) -> int:
        if self.ragged:
            return SLOTS_PER_WORKER * self.workers
        return (self.tiles - self.whole_tiles) * self.splits

    @property
    def draws_tickets(self) -> bool:
        return self.ragged or self.whole_tiles + self.slots > self.workers

    def __str__(self) -> str:
        return "ragged" if self.ragged else "split_keys" if self.slots else "data_parallel"


def divide(problem: Problem, tile: tuple[int, int], places: int, strategy: Strategy) -> Division:
    """For a device on which `places` blocks run at once."""
    pack = strategy.pack
    tile_queries, head_tiles = tile[0] // pack, problem.heads // pack
    tiles = problem.batches * head_tiles * ceil_div(problem.queries, tile_queries)
    section = _section(problem, head_tiles, problem.group // pack, strategy)
    if problem.ragged:  # the device cuts the tiles, since only it knows the lengths
        whole, chunk = (0, _LEAST_CHUNK) if problem.may_cut else (tiles, UNBOUNDED)
        return Division(places, pack, head_tiles, tile_queries, section, whole, 1, chunk, tiles, True)

    longest = most_blocks(problem, tile_queries, tile[1])
    cut = tiles - maximum(tiles // places - strategy.cut_waves, 0) * places
    parts = where(strategy.parts > 0, strategy.parts, strategy.pieces // maximum(cut, 1))
    parts = maximum(1, minimum(parts, SLOTS_PER_WORKER * places // maximum(cut, 1)))
    chunk = ceil_div(longest, where(cut > 0, parts, 1))
    splits = ceil_div(longest, chunk)
    whole = where(splits > 1, tiles - cut, tiles)
    workers = minimum(places, whole + (tiles - whole) * splits)
    return Division(
        workers, pack, head_tiles, tile_queries, section, whole, splits, chunk, tiles, False, strategy.in_turn
    )


def most_blocks(problem: Problem, tile_queries: int, block_keys: int) -> int:
    """No tile sees more blocks of keys than this."""
    left, right, top_left = problem.window
    keys = minimum(problem.keys, problem.queries + right) if top_left else problem.keys
    reach = left + right + minimum(tile_queries, problem.queries)  # it may start anywhere in its first block
    return maximum(1, minimum(ceil_div(keys, block_keys), ceil_div(reach - 1, block_keys) + 1))


def _section(problem: Problem, head_tiles: int, sharing: int, strategy: Strategy) -> int:
    """Uneven tiles are sorted over as many heads as L2 holds. Even ones go head by head.

    Queries and results push keys out of L2. Unless memory is the limit, it is better to have more tiles to sort.
    """
    kv_heads = problem.batches * head_tiles // sharing
    room = where(strategy.memory_bound, _SECTION_TRAFFIC, _SECTION_BYTES)
    fit = maximum(1, room // maximum(where(strategy.memory_bound, problem.head_traffic, problem.head_bytes), 1))
    return sharing * where(strategy.uneven, ceil_div(kv_heads, ceil_div(kv_heads, fit)), 1)
