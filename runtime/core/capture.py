"""Tells whether a launch that is being captured in a CUDA graph comes straight after another of ours.

In a graph, a run of kernels that start early pays a fixed delay. It gains that back only if one of them follows a
kernel that lets it start, as ours do.
"""

from cuda.bindings import driver as cuda

_ACTIVE = cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
_LEGACY = int(cuda.CU_STREAM_LEGACY)  # neither this stream nor 0 can be captured

_ends: dict[int, tuple[int, ...] | None] = {}  # of each stream, as our last captured launch left it


def is_active(stream: int) -> bool:
    return stream > _LEGACY and cuda.cuStreamIsCapturing(stream)[1] == _ACTIVE


def ends_with_ours(stream: int) -> bool:
    return stream in _ends and _ends[stream] == _end(stream)


def note_launch(stream: int) -> None:
    _ends[stream] = _end(stream)


def _end(stream: int) -> tuple[int, ...] | None:
    """The number of the capture, and the nodes that its next one would follow."""
    status, _, number, _, nodes, *_ = cuda.cuStreamGetCaptureInfo(stream)  # CUDA 13 returns more than 12
    return None if status else (int(number), *map(int, nodes))
