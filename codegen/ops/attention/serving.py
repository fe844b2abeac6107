"""The `attention-serving` suite: sinks, fp8 caches, latent attention and masks. Importing this imports torch."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.nn.attention import flex_attention as flex

from cutlass_codegen.runtime import Library, Scaled
from cutlass_codegen.runtime.integers import ceil_div

from ...bench.contest import Contest, Peers
from ...checks.calls import Array
from .bench import Pages, call_of
from .workloads import AttentionWorkload

_BLOCK = 128
_DOCUMENTS = 256, 4097  # the range of their lengths


class SinksContest(Contest):
    """The peer is our own call without them."""

    def __init__(self, library: Library, workload: AttentionWorkload) -> None:
        w, plain, self._library = workload, call_of(workload), library
        sinks, options = Array((w.heads,), w.dtype), plain.options | {"window": w.window and w.window - 1}
        super().__init__("attention", plain._replace(operands={"sinks": sinks}, options=options), w.flops)

    def peers(self) -> Peers:
        options = self.inputs.call.options | {"out": self.inputs.outputs[0]}
        return {"no_sinks": functools.partial(self._library.attention, *self.inputs.arrays, **options)}


class CacheContest(Contest):
    """Pages of fp8. The peer is our own call on pages of Q's type."""

    def __init__(self, library: Library, workload: AttentionWorkload) -> None:
        super().__init__("attention", call_of(workload, kv_dtype="e4m3", scale_dtype="fp32"), workload.flops)
        (_, *cache), self._library, self._pages = self.inputs.arrays, library, Pages(workload)
        self.runs = [functools.partial(self._attend, [Scaled(self._pages.pool(x.values), x.scales[:1]) for x in cache])]
        for x in cache:  # pages belong to no one sequence
            x.scales[1:] = x.scales[:1]

    def peers(self) -> Peers:
        q, *cache = self.inputs.arrays
        pools = [self._pages.pool(x.dequantize().to(q.dtype)) for x in cache]
        return {"16_bits": functools.partial(self._attend, pools, self._library.attention)}

    def _attend(self, pools: list[Any], attend: Callable[..., Any]) -> Any:
        return attend(self.inputs.arrays[0], *pools, out=self.inputs.outputs[0], **self._pages.options)


class NarrowContest(Contest):
    """Q, K and V of fp8. The peer is our own call in the workload's type."""

    def __init__(self, library: Library, workload: AttentionWorkload) -> None:
        call, self._library = call_of(workload, dtype="e4m3", kv_dtype="e4m3", scale_dtype="fp32"), library
        super().__init__("attention", call, workload.flops)

    def peers(self) -> Peers:
        arrays = (x.dequantize().to(self.inputs.outputs[0].dtype) for x in self.inputs.arrays)
        options = self.inputs.call.options | {"out": self.inputs.outputs[0]}
        return {"16_bits": functools.partial(self._library.attention, *arrays, **options)}


class LatentContest(Contest):
    """Pages that serve as both K and V. No fused kernel of torch's takes them, so the peer is two products."""

    def __init__(self, workload: AttentionWorkload) -> None:
        super().__init__("attention", call_of(workload), workload.flops)
        (q, k, _), pages, width = self.inputs.arrays, Pages(workload), workload.head_dim_v
        self.inputs.arrays[2], pool = k[..., :width], pages.pool(k)
        self._pool, self._paging = pool, pages.options
        self.runs = [lambda attend: attend(q, pool, pool[..., :width], out=self.inputs.outputs[0], **pages.options)]

    @property
    def read_bytes(self) -> int:
        return sum(x.nbytes for x in self.inputs.arrays[:2])

    def peers(self) -> Peers:
        q, k, v = (x.flatten(1, 2) for x in self.inputs.arrays)
        q = q * q.shape[2] ** -0.5
        return {"unfused": lambda: (q @ k.mT).softmax(-1) @ v}

    def specialists(self) -> dict[str, Callable[[], Callable[[], Any]]]:
        return {"flash_mla": self._flash_mla}

    def _flash_mla(self) -> Callable[[], Any]:
        """Its schedule is made by the first call, and is not part of its time."""
        flash_mla, width = importlib.import_module("flash_mla"), self.inputs.outputs[0].shape[3]
        q, pool = (x.transpose(1, 2).contiguous() for x in (self.inputs.arrays[0], self._pool))
        arguments = q, pool, *self._paging.values(), width, *flash_mla.get_mla_metadata()
        return lambda: flash_mla.flash_mla_with_kvcache(*arguments, use_legacy=True)[0].transpose(1, 2)


class MaskContest(Contest):
    """Each side's mask is prepared beforehand."""

    def __init__(self, library: Library, workload: AttentionWorkload) -> None:
        w, random, positions = workload, numpy.random.default_rng(0), torch.arange(workload.keys, device="cuda")
        self._seen: Callable[..., Any]
        if w.mask == "documents":
            ends = torch.from_numpy(random.integers(*_DOCUMENTS, w.keys // _DOCUMENTS[0] + 1).cumsum()).cuda()
            document = torch.bucketize(positions, ends, right=True)
            self._seen = lambda b, h, i, j: (document[i] == document[j]) & (j <= i)
        else:
            blocks = torch.from_numpy(random.random((ceil_div(w.keys, _BLOCK),) * 2) < 0.25).cuda()
            self._seen = lambda b, h, i, j: blocks[i // _BLOCK, j // _BLOCK]
        mask = self._seen(0, 0, positions[: w.queries, None], positions)
        super().__init__("attention", call_of(w), 4 * w.batch * w.heads * w.head_dim * int(mask.sum()))
        self.inputs.operands["mask"] = mask
        prepared = library.block_mask(mask) if w.mask == "documents" else library.block_mask(blocks, (_BLOCK, _BLOCK))
        self.runs = [lambda attend: attend(*self.inputs.arrays, out=self.inputs.outputs[0], mask=prepared)]

    def peers(self) -> Peers:
        q, k, v = self.inputs.arrays
        blocks = flex.create_block_mask(self._seen, None, None, q.shape[2], k.shape[2])
        return {"flex": functools.partial(_compiled_flex(), q, k, v, block_mask=blocks)}


@functools.cache
def _compiled_flex() -> Any:
    return torch.compile(flex.flex_attention, dynamic=False)
