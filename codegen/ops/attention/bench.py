"""Attention's peers in `codegen bench`. Importing this imports torch."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cutlass_codegen.runtime.library import Library

from ...bench.contest import Contest, Peers
from ...bench.workloads import Growing
from ...checks.calls import Call
from ...errors import UsageError
from .calls import call, peer
from .workloads import AttentionWorkload

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash2": SDPBackend.FLASH_ATTENTION}


def call_of(w: AttentionWorkload, **keys: str) -> Call:
    spec = {"dtype": w.dtype, "head_dim": w.head_dim, "head_dim_v": w.head_dim_v, "layout": {"v": "row"}, **keys}
    return call(spec | {"score": "s", "operands": {}, "causal": w.causal and "top_left"}, vars(w))  # as torch aligns it


class Pages:
    """A workload's keys, in pages that lie in a random order."""

    def __init__(self, workload: AttentionWorkload) -> None:
        w, self._size = workload, workload.page
        self._places = torch.randperm(w.batch * w.keys // w.page, device="cuda")
        lengths = torch.full((w.batch,), w.keys, dtype=torch.int32, device="cuda")
        self.options = {"page_table": self._places.view(w.batch, -1).int(), "kv_lengths": lengths}

    def pool(self, x: Any) -> Any:
        pages = x.view(torch.uint8).unflatten(2, (-1, self._size)).transpose(1, 2).flatten(0, 1)
        return pages[self._places.argsort()].contiguous().view(x.dtype)


class AttentionContest(Contest):
    unit = "ms"

    def __init__(self, workload: AttentionWorkload) -> None:
        self._workload = w = workload
        super().__init__("attention", call_of(w), w.flops)
        if w.page:
            pages = Pages(w)
            k, v = map(pages.pool, self.inputs.arrays[1:])
            self.variants["paged"] = functools.partial(self._attend_by_pages, k, v, pages.options)

    def peers(self) -> Peers:
        peers: Peers = {name: functools.partial(self._fused, name) for name in self._workload.peers}
        if not (peers := {name: attend for name, attend in peers.items() if _runs(attend)}):
            raise UsageError(f"neither of torch's fused kernels runs {self._workload.label}.")
        return peers

    def _fused(self, backend: str) -> Any:
        with sdpa_kernel(BACKENDS[backend]):
            return peer(self.inputs)()

    def _attend_by_pages(self, k: Any, v: Any, paging: dict[str, Any], attend: Callable[..., Any]) -> Any:
        return attend(self.inputs.arrays[0], k, v, out=self.inputs.outputs[0], **self.inputs.call.options, **paging)


def growing() -> Iterator[Growing]:
    q, out, k, v = (torch.randn(1, heads, 4096, 128, dtype=torch.bfloat16, device="cuda") for heads in (8, 8, 2, 2))

    def attend(library: Library, queries: int, keys: int) -> Callable[[], Any]:
        arrays = q[:, :, :queries], k[:, :, :keys], v[:, :, :keys]
        return functools.partial(library.attention, *arrays, causal=True, out=out[:, :, :queries])

    yield Growing("length of a cache", range(1, 4097), lambda library, keys: attend(library, 1, keys))
    yield Growing("length of a prompt", range(1, 4097), lambda library, length: attend(library, length, length))


def _runs(attend: Callable[[], Any]) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            attend()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True
