"""The `programs` suite: each epilogue, beside the same work in torch. Importing this imports torch."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..checks.calls import Call
from ..product.calls import plain_spec
from .contest import Contest, Peers

_MODES = {"compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}  # the timing makes its own graphs


class Program(NamedTuple):
    source: str
    in_torch: Callable[..., Any]  # takes the product, and by name the operands and the outputs with computed indices
    out_dtype: str | None = None
    integers: tuple[str, ...] = ()

    def spec(self, dtype: str) -> dict[str, Any]:
        spec = plain_spec(dtype, self.source, layout={"a": "row", "b": "col"})
        spec["dtype"]["out"] = self.out_dtype or dtype
        spec["operands"] |= dict.fromkeys(self.integers, "int64")
        return spec


def _residual(acc: Any, residual: Any, gamma: Any) -> Any:
    h = acc.float() + residual
    return (h * gamma).to(acc.dtype), h.to(acc.dtype), (h * h).sum(-1)


def _rope(acc: Any, c: Any, s: Any, pos: Any, slot: Any, keys: Any, values: Any) -> Any:
    heads = acc[:, :5120].unflatten(1, (-1, 128)).float()
    first, second = heads.chunk(2, -1)
    turned = (heads * c[pos, None] + torch.cat([-second, first], -1) * s[pos, None]).flatten(1).to(acc.dtype)
    keys[slot], values[slot] = turned[:, 4096:], acc[:, 5120:]
    return turned[:, :4096]  # only the queries, where we write all the columns


def _head_norm(acc: Any, g: Any) -> Any:
    heads = acc.unflatten(1, (-1, 128)).float()
    ss = (heads * heads).sum(-1, keepdim=True)
    return (heads * torch.rsqrt(ss / 128 + 1e-6) * g).flatten(1).to(acc.dtype), ss


def _swiglu_to_fp8(acc: Any) -> Any:
    gate, up = acc.float().chunk(2, -1)
    y = (torch.nn.functional.silu(gate) * up).unflatten(1, (-1, 128))
    scale = (y.abs() / 448).amax(-1, keepdim=True)
    return (y / scale.clamp(min=1e-12)).flatten(1).to(torch.float8_e4m3fn), scale


def _loss(acc: Any, target: Any) -> Any:
    return acc.float().logsumexp(-1), acc.gather(1, target[:, None]).float()


def _batch_norm(acc: Any) -> Any:
    return acc, acc.float().sum((0, 1, 2)), acc.float().square().sum((0, 1, 2))


PROGRAMS = {
    "residual": Program("h = acc + residual[m, n]; carried[m, n] = h; ss[m] = sum(h * h); h * gamma[n]", _residual),
    "rope": Program(
        "y = where(n < 5120, acc * c[pos[m], n % 128] + rotate_half(acc, 128) * s[pos[m], n % 128], acc);"
        " keys[slot[m], n - 4096] = y; values[slot[m], n - 5120] = y; y",
        _rope,
    ),
    "head-norm": Program(
        "ss[m, n // 128] = sum(acc * acc); acc * rsqrt(ss[m, n // 128] / 128 + 1e-6) * g[n % 128]", _head_norm
    ),
    "swiglu-to-fp8": Program(
        "y = silu(gate) * up; scale[m, n // 128] = max(abs(y) / 448); y / max(scale[m, n // 128], 1e-12)",
        _swiglu_to_fp8,
        out_dtype="e4m3",
    ),
    "loss": Program(
        "lse[m] = logsumexp(acc); picked[m] = sum(where(n == target[m], acc, 0))", _loss, integers=("target",)
    ),
    "batch-norm": Program("total[n] = sum(acc); squares[n] = sum(acc * acc); acc", _batch_norm),
}


class ProgramContest(Contest):
    rivals = len(_MODES)

    def __init__(self, method: str, call: Call, flops: int, program: str) -> None:
        if slot := call.operands.get("slot"):  # torch can skip no slot, and a cache has 1024 columns
            call.operands["slot"] = slot._replace(draw=lambda random: random.permutation(slot.shape[0]))
            call.outputs["keys"] = call.outputs["values"]
        super().__init__(method, call._replace(options=call.options | {"epilogue": call.spec["epilogue"]}), flops)
        self._program = PROGRAMS[program]

    @abc.abstractmethod
    def product(self) -> tuple[Callable[..., Any], list[Any]]:
        """torch's, with its arguments."""

    @abc.abstractmethod
    def plain(self) -> Callable[[], Any]:
        """Our own product, with no epilogue."""

    def peers(self) -> Peers:
        (product, arguments), outputs = self.product(), zip(self.inputs.call.outputs, self.inputs.outputs, strict=True)
        named = self.inputs.operands | {name: x for name, x in outputs if name in ("keys", "values")}

        def run(mode: str) -> Any:
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                return _compiled(product, self._program.in_torch, mode)(arguments, named)

        return {name: functools.partial(run, mode) for name, mode in _MODES.items()} | {"plain": self.plain()}


@functools.cache
def _compiled(product: Callable[..., Any], rest: Callable[..., Any], mode: str) -> Any:
    torch.compiler.config.recompile_limit = 64  # every workload goes through this one function
    return torch.compile(lambda xs, named: rest(product(*xs), **named), fullgraph=True, dynamic=False, mode=mode)
