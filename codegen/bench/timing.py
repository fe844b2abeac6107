"""Device time, from CUDA graphs replayed in turn so that all the contestants share the same clocks."""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch

ROUNDS = 12
_GRAPH_US = 1500.0  # long enough that starting a graph is noise
_MAX_CALLS = 200
_MAX_SETS = 200

Call = Callable[[int], object]  # takes the index of the set of inputs to use
Alone = Callable[[], contextlib.AbstractContextManager[object]]  # inside which no other process uses the GPU


class Sized(Protocol):
    @property
    def read_bytes(self) -> int: ...


Inputs = TypeVar("Inputs", bound=Sized)


def rotation(make: Callable[[], Inputs]) -> list[Inputs]:
    """Enough sets of inputs that none is still in L2 when its turn comes again."""
    first = make()
    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return [first, *(make() for _ in range(min(math.ceil(2 * cache_bytes / first.read_bytes), _MAX_SETS) - 1))]


def microseconds(
    calls: Sequence[Call],
    sets: int,
    rough_us: float,
    rounds: int = ROUNDS,
    back_to_back: bool = False,
    alone: Alone = contextlib.nullcontext,
) -> list[float]:
    """The median time of each call.

    Back to back, each of our kernels would start while the last one ends, which a model rarely allows. So by default a
    small kernel of torch's follows every call, and the time that it takes alone is taken off.
    """
    repeats = sets * max(1, min(math.ceil(max(_GRAPH_US / rough_us, 2) / sets), _MAX_CALLS // sets))
    if back_to_back:
        return _race([(call, repeats) for call in calls], sets, rounds, alone)
    counter = torch.zeros(1, device="cuda")

    def spaced(call: Call) -> Call:
        return lambda index: (call(index), counter.add_(1))

    graphs = [*((spaced(call), repeats) for call in calls), (spaced(lambda index: None), _MAX_CALLS)]
    *times, spacer = _race(graphs, sets, rounds, alone)
    return [time - spacer for time in times]


def _race(calls: Sequence[tuple[Call, int]], sets: int, rounds: int, alone: Alone) -> list[float]:
    """Each call is repeated in a graph. The order is reversed every other round, so none always follows another."""
    torch.cuda.empty_cache()  # the last graphs' memory, which cannot be released during a capture
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graphs = [_capture(call, sets, repeats) for call, repeats in calls]
    with alone(), torch.cuda.stream(stream):
        events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in calls]
        for turn in range(rounds + 1):
            for index in range(len(calls))[:: 1 if turn % 2 else -1]:
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                start.record()
                graphs[index].replay()
                end.record()
                events[index].append((start, end))
        stream.synchronize()
    milliseconds = (statistics.median(start.elapsed_time(end) for start, end in pairs[1:]) for pairs in events)
    return [time * 1e3 / repeats for time, (_, repeats) in zip(milliseconds, calls, strict=True)]


def _capture(call: Call, sets: int, repeats: int) -> torch.cuda.CUDAGraph:
    call(0)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # torch.cuda.graph would also collect garbage and empty the cache, for every graph
    try:
        for index in range(repeats):
            call(index % sets)
    finally:
        graph.capture_end()
    return graph
