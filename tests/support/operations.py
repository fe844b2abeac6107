"""One call of every operation, with its result in float64, for the edge cases that touch them all."""

from collections.abc import Callable
from typing import Any, NamedTuple

from runtime import QuantizedWeight

KINDS = ("gemm", "int4", "grouped_gemm", "moe_gemm", "moe", "conv2d", "depthwise", "attention")
WITH_EPILOGUES = tuple(kind for kind in KINDS if kind not in ("moe", "attention"))
# Rows, columns and depth. A deep problem has few tiles, so they are shared along K or cut along the keys.
SIZES = {"tiny": (3, 5, 7), "small": (17, 64, 64), "deep": (100, 72, 4096)}


class Call(NamedTuple):
    method: str
    arrays: list[Any]
    options: dict[str, Any]
    product: Callable[..., Any]  # of the arrays, in float64 on the CPU

    def __call__(self, library, **more):
        return getattr(library, self.method)(*self.arrays, **self.options, **more)

    def replacing(self, index, array):
        return self._replace(arrays=[array if at == index else x for at, x in enumerate(self.arrays)])

    def exact(self):
        dense = (x.to("cpu").dequantize() if isinstance(x, QuantizedWeight) else x.cpu() for x in self.arrays)
        return self.product(*(x.double() if x.is_floating_point() else x for x in dense))


def assert_near(got, exact):
    """Within a few roundings to bf16: of an element, and of a typical one."""
    assert got.shape == exact.shape
    assert ((got.cpu().double() - exact).abs() <= 2**-6 * (exact.abs() + exact.abs().mean())).all()


def make_call(kind, size="small"):
    """The arrays are made on the CPU, so that no kernel but ours runs on the GPU."""
    import torch

    (m, n, k), functional = SIZES[size], torch.nn.functional

    def random(*shape):
        return torch.randn(shape).bfloat16()

    def routed(x, w, experts):
        return (x @ w)[experts, torch.arange(len(x))]

    def convolved(x, w):
        groups = x.shape[3] // w.shape[3]
        return functional.conv2d(*(y.permute(0, 3, 1, 2) for y in (x, w)), padding=1, groups=groups).permute(0, 2, 3, 1)

    def layer(x, w_in, w_out, experts, weights):
        return routed(routed(x, w_in, experts).relu().bfloat16().double(), w_out, experts) * weights[:, None]

    def grouped(x, w, ends):
        return routed(x, w, (torch.arange(len(x))[:, None] >= ends).sum(1))

    experts, channels = torch.randint(3, (m,)), min(k, 512)
    if kind == "int4":
        codes, scales = torch.randint(16, (k, n)), random(-(-k // 128), n)
        call = Call("gemm", [random(m, k), QuantizedWeight.from_codes(codes, scales, group_size=128)], {}, torch.matmul)
    elif kind in ("conv2d", "depthwise"):
        w = random(n, 3, 3, channels) if kind == "conv2d" else random(channels, 3, 3, 1)
        call = Call(
            "conv2d", [random(1, m, 2, channels), w], {"padding": 1, "groups": channels // w.shape[3]}, convolved
        )
    elif kind == "attention":
        arrays = [random(1, 2, rows, 64) for rows in (m, k, k)]
        call = Call(kind, arrays, {}, functional.scaled_dot_product_attention)
    elif kind == "moe":
        arrays = [random(m, k), random(3, k, n), random(3, n, n), experts, random(m)]
        call = Call(kind, arrays, {"activation": "relu(acc)"}, layer)
    elif kind == "gemm":
        call = Call(kind, [random(m, k), random(n, k).T], {}, torch.matmul)
    else:
        indices, product = (experts, routed) if kind == "moe_gemm" else (torch.tensor([1, 1, m]), grouped)
        call = Call(kind, [random(m, k), random(3, k, n), indices], {}, product)
    return call._replace(arrays=[x.to("cuda") for x in call.arrays])
