"""GEMM's own config keys, and the tilings that the JIT chooses among."""

import contextlib
import functools
from typing import Annotated, Any, ClassVar

from pydantic import PlainValidator, WithJsonSchema

from cutlass_codegen.runtime.core.archs import HOPPER
from cutlass_codegen.runtime.ops.gemm import pairs
from cutlass_codegen.runtime.ops.gemm.choose import GemmRequest
from cutlass_codegen.runtime.product import addends
from cutlass_codegen.runtime.product.bind import B_PARTS

from ...abi import Signature
from ...config import fields
from ...config.backward import EMPTY
from ...config.fields import Counts, Flag, Section
from ...designing import problems
from ...errors import RuleError
from ...product import calls, catalog
from ...product.config import SkeletonConfig
from ...product.design import design_product, types_of
from ...render import Design
from ...targets.product import Choices, Geometry

_LAYOUT_KEYS = ("a", "b")

# What is left of some 300 tilings, after leaving out those that the cost model seldom chose with profit.
POOL = (
    *(Choices((128, n, 64), (2, 1)) for n in (256, 192, 176, 128, 64)),
    *(Choices((128, n, 64), (1, 2)) for n in (256, 224, 128, 112, 80, 64)),
    Choices((192, 128, 64), (2, 1)),
    *(Choices((192, n, 64), (1, 2)) for n in (176, 144, 128, 112, 96, 64)),
    *(Choices((256, n, 64), (1, 2)) for n in (160, 144, 128, 112)),
    # Rows that straddle lines cost TMA and L2 double, and in a wide cluster each block loads fewer of them.
    *(Choices((m, 128, 64), (2, 2)) for m in (256, 192)),
    *(Choices((128, n, 64), (2, 2), pingpong=True) for n in (192, 160, 128)),
    Choices((128, 112, 64), (2, 2)),
    *(Choices((128, n, 64), (4, 2)) for n in (160, 144, 112, 96, 80, 64)),
    *(Choices((64, n, 64), (4, 2)) for n in (128, 80, 64)),
    *(Choices((64, 96, 64), cluster) for cluster in ((2, 4), (4, 1))),
    Choices((128, 80, 64), (1, 4)),
    *(Choices((128, n, 64), (2, 1), pingpong=True) for n in (192, 128)),
    *(Choices((128, n, 64), (1, 2), pingpong=True) for n in (160, 128, 96)),
    *(Choices((128, n, 64), pingpong=True) for n in (192, 160, 128, 112, 96, 64, 32)),
    Choices((64, 128, 64), pingpong=True),
    *(Choices((128, n, 64)) for n in (208, 160, 144, 128, 112, 96, 80, 64)),
    *(Choices((192, n, 64)) for n in (192, 112, 64)),
    *(Choices((256, n, 64)) for n in (64, 32)),
    *(Choices((64, n, 64)) for n in (160, 128, 96, 80, 64, 32)),
    *(Choices((64, n, 128)) for n in (112, 64, 32, 16)),
    Choices((64, 32, 128), (1, 4)),
    *(Choices((64, n, 128), cluster_k=k) for n, k in ((64, 2), (32, 2), (64, 4), (32, 4), (16, 4))),
    Choices((128, 128, 64), (2, 1), cluster_k=2),
    *(Choices((m, 128, 64), warps=(1, 8)) for m in (160, 144, 96, 80, 32)),
    *(Choices((m, n, 64), (1, 2), warps=(1, n // 16)) for m, n in ((144, 128), (96, 192), (96, 128))),
    *(Choices((m, 64, 128), warps=(1, 4)) for m in (32, 16)),
)


def _addends(value: object) -> tuple[str, ...]:
    dtypes = tuple(map(fields.input_dtype, value if isinstance(value, list | tuple) else [value]))
    if len(dtypes) > addends.MAX_ADDENDS or not {*dtypes} <= {*addends.DTYPES}:
        raise ValueError(f"give up to {addends.MAX_ADDENDS} types, each fp16 or bf16.")
    return dtypes


class Shapes(Section):
    """Every combination of these sizes."""

    m: Counts
    n: Counts
    k: Counts
    batch: Counts = (1,)


class Config(SkeletonConfig):
    """A matrix product with a fused epilogue."""

    SWEEPABLE: ClassVar = ("dtype", "precision", "group_size", "layout", *SkeletonConfig.TILING, "arch")

    layout: Annotated[
        dict[str, str],
        PlainValidator(fields.by_key(_LAYOUT_KEYS, fields.order)),
        WithJsonSchema(fields.by_key_schema(_LAYOUT_KEYS, {"enum": ["row", "col"]})),
    ] = {}
    """The default, a: row and b: col, is x @ weight.T."""
    addends: Annotated[
        tuple[str, ...],
        PlainValidator(_addends),
        WithJsonSchema({"anyOf": [fields.DTYPE_SCHEMA, {"type": "array", "items": fields.DTYPE_SCHEMA}]}),
    ] = ()
    """For a sum of products, the type of each pair after the first: fp16 or bf16."""
    staged_addends: Flag = False
    """On sm_90a, those pairs go through the stages as more of K, so they take the first pair's type and layout."""
    empty: Flag = False
    """With stages: 0, a kernel that serves only K = 0. It is only its epilogue, and runs at the speed of memory."""
    shapes: tuple[Shapes, ...] = ()
    """The problems that `codegen verify` runs."""

    def orders(self) -> dict[str, str]:
        return super().orders() | self.layout

    def is_empty(self) -> bool:
        return self.empty

    def further_products(self) -> tuple[str, ...]:
        return () if self.staged_addends else tuple(self.addends)

    def add_mainloop(self, signature: Signature, geometry: Geometry) -> None:
        for pair in range(1 + len(self.addends)) if self.staged_addends else ():
            signature.add(pairs.PairDepth, prefix=pairs.prefix_of(pair))
            for name in ("a", *B_PARTS[: geometry.b_parts]) if pair else ():
                geometry.add_input(signature, f"{pairs.prefix_of(pair)}_{name}")


def design(config: Config, family: str) -> Design:
    keys: dict[str, Any] = {"shapes": problems(config.shapes)} | ({"empty": True} if config.empty else {})
    if config.staged_addends:
        form = types_of(config).format
        if {*config.addends} != {form.a.dtype} or form.b.dtype != form.a.dtype:
            raise RuleError("staged_addends", "it needs addends, which all have the type of both a and b.")
        if config.target != HOPPER or config.stages == 0:
            raise RuleError("staged_addends", f"it needs a kernel for {HOPPER} that has stages.")
        keys |= {"addends": [*config.addends], "staged_addends": True}
    return design_product(config, family, "gemm", keys)


def candidates(request: GemmRequest, arch: str, sms: int) -> list[Design]:
    if request.empty:
        name, keys = catalog.kernel_name("", request.types, arch, "empty"), request.types.keys()
        with contextlib.suppress(RuleError):
            return [design(Config.model_construct(name=name, op="gemm", arch=arch, **keys, **EMPTY), name)]
    offer = functools.partial(catalog.candidates, Config, design, POOL, request, arch, sms)
    return offer() + (offer(("staged_addends",)) if request.stages_addends else [])


def fault(spec: dict[str, Any], shape: dict[str, int]) -> str:
    return "this kernel serves only K = 0." if "empty" in spec and shape["k"] else calls.fault(spec, shape["n"])
