"""fp32 arrays for the weights' gradients, whose kernels take only 16 bits. Each is split into parts of bf16."""

from typing import Any

import torch

# The parts of the two sides whose products matter. The least come first, so that the sum does not round them away.
_PAIRS = {"tf32": ((1, 0), (0, 1), (0, 0)), "full": ((2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0))}


def in_pairs(left: Any, right: Any, precision: str, axis: int) -> tuple[Any, Any]:
    """With a new axis, along which the products are to be summed too."""
    lefts, rights = (_parts(x, 1 + _PAIRS[precision][0][0]) for x in (left, right))
    pairs = [(lefts[i], rights[j]) for i, j in _PAIRS[precision]]
    return torch.stack([x for x, _ in pairs], axis), torch.stack([y for _, y in pairs], axis)


def _parts(x: Any, count: int) -> list[Any]:
    """Each is what the earlier ones leave. Masking, unlike a conversion there and back, survives a compiler."""
    if count == 1:
        return [x.bfloat16()]
    first = (x.view(torch.int32) + 2**15 & -(2**16)).view(torch.float32)
    return [first.bfloat16(), *_parts(x - first, count - 1)]
