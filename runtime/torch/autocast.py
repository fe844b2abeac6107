"""`torch.autocast`, for the layers and the attention that stand in for torch's own."""

from typing import Any

import torch


def autocast_dtype(x: Any) -> Any:
    """The type in which torch would multiply this tensor, or None outside autocast."""
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") and x.is_cuda else None


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """As torch does, this leaves float64 and integers alone. Any but the first may be None."""
    if (dtype := autocast_dtype(tensors[0])) is None:
        return tensors
    return tuple(x.to(dtype) if x is not None and x.is_floating_point() and x.itemsize <= 4 else x for x in tensors)
