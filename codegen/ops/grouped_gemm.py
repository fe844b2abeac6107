"""Grouped GEMM: its own config keys, and the JIT's candidates. `moe_gemm` has the same kernel."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, PlainValidator, StrictStr, WithJsonSchema

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.ops.grouped import MAX_GROUPS, GroupedRequest

from ..config import fields
from ..config.fields import Counts, Section
from ..errors import RuleError
from ..render import Design, Signature
from . import calls, common, gemm, gemm_catalog, gemm_explain, helper_kernels, skeleton
from .gemm_catalog import Choices
from .gemm_drawing import describe as describe
from .grouped_verify import verify as verify
from .skeleton import SkeletonConfig
from .skeleton import advice as advice
from .skeleton import tunings as tunings

# A pair along M would waste up to two tiles' rows of each group.
POOL = (
    *(Choices((m, 256, 64), (1, 1)) for m in (128, 64)),
    *(Choices((m, n, 64), (1, 2)) for m, n in ((128, 256), (192, 192), (128, 128))),
    Choices((128, 256, 64), (2, 1)),
    *(Choices((64, n, 64), (1, 1)) for n in (128, 64)),
)
_LEFT_TO_THE_DEVICE = (None, "auto", "stream_k", "data_parallel")


class GroupedShapes(Section):
    """Every combination of these sizes."""

    tokens: Counts
    experts: Counts
    k: Counts
    n: Counts


Shapes = GroupedShapes


class Config(SkeletonConfig):
    """A product whose rows fall into groups, each with its own B."""

    OP: ClassVar = "grouped_gemm"
    SWEEPABLE: ClassVar = tuple(key for key in gemm.Config.SWEEPABLE if key not in ("splits", "raster"))
    TEMPLATE: ClassVar = "grouped_gemm.cu.j2"
    MAINLOOP: ClassVar = "grouped"
    DIALECT: ClassVar = epilogue.GROUPED
    SCHEDULE_PARAMETERS: ClassVar = ("height", "tiles_n", "k_tiles", "workers")
    SHARING_PARAMETERS: ClassVar = ("most_splits", "sorted")

    layout: Annotated[
        dict[str, str],
        PlainValidator(fields.by_key(("b",), fields.order)),
        WithJsonSchema(fields.by_key_schema(("b",), {"enum": ["row", "col"]})),
    ] = {}
    """The default, b: col, is a transposed view of weights [E, N, K]. Weights [E, K, N] are b: row."""
    cluster: Annotated[tuple[int, ...], PlainValidator(fields.extents((2, 1))), fields.extents_schema(2)] = (1, 1)
    """On sm_90a, the blocks along M and N that share their loads by multicast."""
    epilogue: Annotated[StrictStr, AfterValidator(lambda x: epilogue.parse(x, epilogue.GROUPED).text)] | None = None
    """An expression over acc, or over gate and up, such as acc * scale[e] + bias[e, n]."""
    shapes: tuple[GroupedShapes, ...] = ()
    """The problems that `codegen verify` runs."""

    def orders(self) -> dict[str, str]:
        return super().orders() | self.layout


call = calls.grouped_gemm


def design(config: Config, family: str) -> Design:
    if extra := [x for x in ("schedule", "splits", "raster") if getattr(config, x) not in _LEFT_TO_THE_DEVICE]:
        raise RuleError(
            extra[0], "a grouped kernel's tiles are listed, and cut along K, on the device. Use schedule: auto."
        )

    def parameters(signature: Signature) -> None:
        signature.pointer("sources", "const int").scalars("int32", "picks", "repeats").line()
        signature.pointer("targets", "const int").pointer("table", "const Band").pointer("entries", "const int").line()

    keys = {"shapes": common.problems(config.shapes)}
    return skeleton.design(config, family, config.OP, keys, parameters)


def fault(spec: dict[str, Any], shape: dict[str, int]) -> str:
    return f"the limit is {MAX_GROUPS:,} experts." if shape["experts"] > MAX_GROUPS else gemm.fault(spec, shape)


def helpers(arch: str) -> list[Design]:
    return [helper_kernels.repack(arch), helper_kernels.route(arch)]


def candidates(request: GroupedRequest, arch: str, model: type[Config] = Config) -> list[Design]:
    return gemm_catalog.legal(model, design, request, arch, request.layout, POOL)


def explain(design: Design, shape: dict[str, int] | None, device: Device) -> dict[str, Any]:
    """The schedule is that of groups of equal size."""
    if shape:
        shape = {
            "m": -(-shape["tokens"] // shape["experts"]),
            "n": shape["n"],
            "k": shape["k"],
            "batch": shape["experts"],
        }
    return gemm_explain.explain(design, shape, device)
