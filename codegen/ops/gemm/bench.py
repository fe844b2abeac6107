"""GEMM's peers in `codegen bench`. Importing this imports torch."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cutlass_codegen.runtime import Scaled
from cutlass_codegen.runtime.integers import round_up
from cutlass_codegen.runtime.library import Library

from ...bench.contest import Contest, Peers
from ...bench.programs import PROGRAMS, ProgramContest
from ...bench.workloads import Growing
from ...checks.calls import Call
from ...product.calls import IN_BLOCKS, plain_spec, with_weight
from .calls import call
from .workloads import AdapterWorkload, GemmWorkload, ProgramWorkload, QuantizedWorkload

_INT4PACK_ROWS = 256  # beyond which torch's kernel takes too long to be worth timing
_PADDED = 64  # elements, which make a line


def _cublas(a: Any, b: Any, out: Any, **_: Any) -> Any:
    product = torch.bmm if a.dim() == 3 else torch.mm
    return product(a, b, out=out) if out.shape[-1] == b.shape[-1] else product(a, b)


@functools.cache
def _one() -> Any:
    return torch.ones((), device="cuda")


def _scaled_mm(a: Any, b: Any, out: Any, fast: bool = False) -> Any:
    return torch._scaled_mm(a, b, _one(), _one(), out_dtype=out.dtype, use_fast_accum=fast, out=out)


def _eager_swiglu(a: Any, b: Any, out: Any) -> Any:
    gate, up = torch.mm(a, b).chunk(2, dim=-1)
    return torch.mul(torch.nn.functional.silu(gate), up, out=out)


# cuBLAS computes the product alone, whatever our epilogue is.
PEERS: dict[str, Callable[..., Any]] = {
    "cublas": _cublas,
    "cublaslt_gelu": lambda a, b, out, bias: torch._addmm_activation(bias, a, b, use_gelu=True, out=out),
    "scaled_mm": _scaled_mm,
    "int_mm": lambda a, b, out: torch._int_mm(a, b, out=out),
    "eager_swiglu": _eager_swiglu,
    "eager_residual": lambda a, b, out, bias, residual: torch.addmm(bias, a, b, out=out).add_(residual),
}


class GemmContest(Contest):
    def __init__(self, workload: GemmWorkload) -> None:
        self._workload = w = workload
        super().__init__("gemm", self._call(), 2 * w.m * w.n * w.k * w.batch)
        if w.against_data_parallel:
            self.variants["data_parallel"] = functools.partial(self.inputs.run, schedule="data_parallel")

    def peers(self) -> Peers:
        (a, b), w = self.inputs.values().arrays, self._workload
        a = a.to(self.inputs.outputs[0].dtype) if isinstance(self.inputs.arrays[0], Scaled) else a
        b = b.to(a.dtype)
        b = b.mT.contiguous().mT if w.layout[1] == "col" else b  # a dequantized weight may have any layout
        out, options = self.inputs.outputs[0], {"fast": True} if w.precision == "fast" else {}

        def peer() -> Any:
            before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, w.precision == "tf32"
            try:
                return PEERS[w.peer](a, b, out, **self.inputs.operands, **options)
            finally:
                torch.backends.cuda.matmul.allow_tf32 = before

        return {w.peer: peer} | ({"padded": _padded(a, b, out)} if w.against_padding else {})

    def specialists(self) -> dict[str, Callable[[], Callable[[], Any]]]:
        w = self._workload
        plain = (w.dtype, w.layout, w.batch, w.epilogue) == ("bf16", ("row", "col"), 1, None)
        return {"deep_gemm": self._deep_gemm} if plain and w.n % 8 == w.k % 8 == 0 else {}

    def _call(self) -> Call:
        w = self._workload
        spec = plain_spec(w.dtype, w.epilogue, w.precision, layout=dict(zip("ab", w.layout, strict=True)))
        return call(spec, vars(w))._replace(options={"epilogue": w.epilogue, "precision": w.precision})

    def _deep_gemm(self) -> Callable[[], Any]:
        (a, b), out = self.inputs.arrays, torch.empty_like(self.inputs.outputs[0])
        multiply = importlib.import_module("deep_gemm").bf16_gemm_nt
        return lambda: (multiply(a, b.T, out), out)[1]


class AdapterContest(Contest):
    def __init__(self, library: Library, workload: AdapterWorkload) -> None:
        w, self._library = workload, library
        spec = plain_spec(w.dtype, layout={"b": "col"}, addends=[w.dtype])
        spec = with_weight(spec, f"int{w.bits}", w.group_size) if w.bits else spec
        super().__init__("gemm", call(spec, vars(w)), 2 * w.m * w.n * (w.k + w.rank))

    def peers(self) -> Peers:
        return {"plain": functools.partial(self._library.gemm, *self.inputs.arrays, out=self.inputs.outputs[0])}


class QuantizedContest(GemmContest):
    _workload: QuantizedWorkload

    def peers(self) -> Peers:
        w, peers = self._workload, super().peers()
        whole = w.k % 128 == 0 and w.n % 8 == 0 and not (w.floats or w.narrow)
        if (w.bits, w.dtype, w.batch, w.layout[0]) == (4, "bf16", 1, "row") and whole and w.m <= _INT4PACK_ROWS:
            peers["int4pack"] = self._int4pack()
        return peers

    def specialists(self) -> dict[str, Callable[[], Callable[[], Any]]]:
        w = self._workload
        return {"humming": self._humming} if (w.batch, w.epilogue, w.floats, w.narrow) == (1, None, "", False) else {}

    def _call(self) -> Call:
        w, plain = self._workload, super()._call()
        spec = with_weight(plain.spec, w.floats or ("int4" if w.bits <= 4 else "int8"), w.group_size)
        if w.narrow:
            spec |= {"dtype": spec["dtype"] | {"a": "e4m3"}, "scales": {"a": [1, -1]}, "scale_dtype": "fp32"}
        return call(spec, vars(w))._replace(options=plain.options)

    def _int4pack(self) -> Callable[[], Any]:
        """It takes two codes to a byte, the first on top, and computes (code - 8) * scale + offset."""
        a, weight = self.inputs.arrays
        codes, scales = weight.codes().T, weight.scales
        packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte().contiguous(), 8)
        factors = torch.stack([scales, weight.offsets + 8 * scales], -1)
        return functools.partial(torch._weight_int4pack_mm, a, packed, weight.group_size, factors)

    def _humming(self) -> Callable[[], Any]:
        """It quantizes the weight again, with a scale for each group and no offset."""
        (a, weight), w = self.inputs.arrays, self._workload
        config = {"dtype": f"int{w.bits}", "group_size": w.group_size}
        layer = importlib.import_module("humming.layer").HummingLayer(w.n, w.k, config, torch_dtype=a.dtype).cuda()
        layer.load_from_unquantized(weight.dequantize().T.contiguous())
        layer.transform()
        return functools.partial(layer, a)


class ScaledContest(GemmContest):
    """Both peers are given A's scales column by column, as they need them. That copy is not timed."""

    def peers(self) -> Peers:
        (a, b), out = self.inputs.arrays, self.inputs.outputs[0]
        arrays = a.values, b.values, a.scales.T.contiguous().T, b.scales
        return {"scaled_mm": functools.partial(torch._scaled_mm, *arrays, out_dtype=out.dtype, out=out)}

    def specialists(self) -> dict[str, Callable[[], Callable[[], Any]]]:
        return {"deep_gemm": self._deep_gemm}

    def _call(self) -> Call:
        return call(super()._call().spec | IN_BLOCKS, vars(self._workload))

    def _deep_gemm(self) -> Callable[[], Any]:
        deep_gemm, (a, b) = importlib.import_module("deep_gemm"), self.inputs.arrays
        scales, out = deep_gemm.get_mn_major_tma_aligned_tensor(a.scales), torch.empty_like(self.inputs.outputs[0])
        return lambda: (deep_gemm.fp8_gemm_nt((a.values, scales), (b.values.T, b.scales.T), out), out)[1]


class GemmProgramContest(ProgramContest):
    def __init__(self, library: Library, workload: ProgramWorkload) -> None:
        w = workload
        super().__init__("gemm", call(PROGRAMS[w.program].spec(w.dtype), vars(w)), 2 * w.m * w.n * w.k, w.program)
        self._library = library

    def product(self) -> tuple[Callable[..., Any], list[Any]]:
        return torch.matmul, self.inputs.arrays

    def plain(self) -> Callable[[], Any]:
        a, b = self.inputs.arrays
        return functools.partial(self._library.gemm, a, b, out=a.new_empty(len(a), b.shape[1]))


def growing() -> Iterator[Growing]:
    x, w, out = (torch.randn(4096, columns, dtype=torch.bfloat16, device="cuda") for columns in (1024, 1024, 4096))
    yield Growing(
        "M of Mx4096x1024",
        range(1, 4097),
        lambda library, m: functools.partial(library.gemm, x[:m], w.T, out=out[:m]),
    )


def _padded(a: Any, b: Any, out: Any) -> Callable[[], Any]:
    """`torch.mm` on copies whose rows are aligned. As ours does, it copies only the arrays that need it."""
    (m, k), n = a.shape, b.shape[1]
    depth, columns = (size if size % 8 == 0 else round_up(size, _PADDED) for size in (k, n))
    wide_a = a if depth == k else a.new_zeros(m, depth)
    wide_b = b if (depth, columns) == (k, n) else b.new_zeros(columns, depth).T
    wide_out = out if columns == n else out.new_empty(m, columns)

    def peer() -> Any:
        for padded, given in ((wide_a, a), (wide_b, b)):
            if padded is not given:
                padded[: given.shape[0], : given.shape[1]].copy_(given)
        torch.mm(wide_a, wide_b, out=wide_out)
        return out if wide_out is out else out.copy_(wide_out[:, :n])

    return peer
