"""The backend `cutlass_codegen` of `torch.compile`. Importing this imports torch.

It takes the products, convolutions and attention out of a graph, and hands the rest to Inductor.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import compile_fx

from cutlass_codegen import runtime

from .. import jit
from .attention import replace_attention
from .fusion import fuse
from .kernels import Kernels

__all__ = ["compile_graph"]


def compile_graph(
    graph: Any, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` may have a folder to `save` the kernels in, or a `bundle` that has them. The rest are Inductor's."""
    options = dict(options or {})
    bundle, save = (None if (x := options.pop(key, None)) is None else Path(x).absolute() for key in ("bundle", "save"))
    if bundle and save:
        raise runtime.ArgumentError("options has both 'bundle' and 'save'. Save from a compile that has no bundle.")
    of_mode = torch._inductor.list_mode_options(mode) if mode else {}
    return compile_with(_kernels(bundle, save), graph, inputs, of_mode | options)


def compile_with(kernels: Kernels, graph: Any, inputs: Sequence[Any], config: dict[str, Any]) -> Callable[..., Any]:
    def compile_part(part: Any, *arguments: Any, **keywords: Any) -> Any:
        """The forward pass or the backward one, in ATen's operators."""
        fuse(part, kernels)
        return compile_fx.compile_fx_inner(part, *arguments, **keywords)

    replace_attention(graph, kernels)
    # That cache is keyed on the graph as it is now, which the other backend has too.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        compiled: Callable[..., Any] = compile_fx.compile_fx(graph, inputs, compile_part, config)
    return compiled


@functools.cache
def _kernels(bundle: Path | None, save: Path | None) -> Kernels:
    """A model's graphs share them, so that what is saved has them all."""
    return Kernels(runtime.load(bundle) if bundle else jit(), save)
