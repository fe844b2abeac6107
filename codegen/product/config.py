"""The config keys that every kernel on the GEMM skeleton has."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import PlainValidator, WithJsonSchema

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.formats import FLOAT4_GROUPS, PRECISIONS
from cutlass_codegen.runtime.product import bind
from cutlass_codegen.runtime.product.schedule import RASTERS, SCHEDULES
from cutlass_codegen.runtime.quantized.layout import GROUP_SIZES

from ..abi import Signature
from ..config import fields
from ..config.fields import Count, Expression, Flag, KernelConfig, OperandTypes, OutputTypes, StagesOrNone
from ..targets.product import Gather, Geometry

_DTYPE_KEYS = ("a", "b", "out")


class SkeletonConfig(KernelConfig):
    TILING: ClassVar[tuple[str, ...]] = (
        "tile",
        "warps",
        "cluster",
        "cluster_k",
        "stages",
        "pingpong",
        "schedule",
        "splits",
        "raster",
        "swizzle",
        "programmatic_launch",
    )
    TEMPLATE: ClassVar = "gemm.cu.j2"
    PREFIX: ClassVar = ""  # of the JIT's kernels' names
    DIALECT: ClassVar = epilogue.EPILOGUE
    GATHERS: ClassVar[Mapping[str, Gather]] = {}  # for each skeleton, if threads may copy A row by row
    # The groups of parameters that say how its work is divided, and those that it adds if it can share tiles along K.
    SCHEDULE: ClassVar[tuple[type, ...]] = (bind.Raster, bind.Depth)
    SHARING: ClassVar[type] = bind.Sharing
    GROUPED: ClassVar = False  # its strips start at any row
    SIDE_BY_SIDE: ClassVar = False  # its batches are groups of the output's columns

    dtype: Annotated[
        dict[str, str],
        PlainValidator(fields.by_key(_DTYPE_KEYS, fields.input_dtype, everywhere=("a", "b"))),
        WithJsonSchema({"anyOf": [fields.DTYPE_SCHEMA, fields.by_key_schema(_DTYPE_KEYS, fields.DTYPE_SCHEMA)]}),
    ]
    """One type, or those of a, b and out. A quantized b is int4, or beside 16 bits also int8, mxfp4 or nvfp4."""
    group_size: Annotated[
        int | None,
        PlainValidator(fields.group_size),
        WithJsonSchema({"enum": [FLOAT4_GROUPS["nvfp4"], *GROUP_SIZES, "channel", None]}),
    ] = None
    """The rows of a quantized b that share a scale. The default, 128, also serves 256 and a whole column."""
    scales: Annotated[
        dict[str, tuple[int, ...]],
        PlainValidator(fields.scale_blocks),
        WithJsonSchema(fields.by_key_schema(("a", "b"), fields.BLOCK_SCHEMA)),
    ] = {}
    """The blocks of an 8-bit a and b that share a scale, as in {a: [1, 128], b: [128, 128]}."""
    precision: Annotated[str, PlainValidator(fields.choice(PRECISIONS)), WithJsonSchema({"enum": list(PRECISIONS)})] = (
        "full"
    )
    """tf32 multiplies fp32 as tf32, and fast lets tensor cores keep the whole of an fp8 sum."""
    tile: Annotated[tuple[int, ...], PlainValidator(fields.extents((128, 256, 64))), fields.extents_schema(3)] = ()
    """M, N and K of one block's tile."""
    warps: Annotated[tuple[int, ...], PlainValidator(fields.extents((8, 1))), fields.extents_schema(2)] = ()
    """The warps along M and N that work on one tile. On sm_90a they come in warpgroups of 4 along M."""
    cluster: Annotated[tuple[int, ...], PlainValidator(fields.extents((2, 1))), fields.extents_schema(2)] = ()
    """On sm_90a, the blocks along M and N that share their loads by multicast. The default is [2, 1]."""
    cluster_k: Count = 1
    """On sm_90a, a cluster's blocks along K. They add up their sums through distributed shared memory."""
    stages: StagesOrNone = "auto"
    """The tiles of A and B in flight. With 0, they go straight to registers, which suits small products."""
    pingpong: Flag = False
    """On sm_90a, two teams of warps take turns on tiles, which hides the epilogue."""
    schedule: Annotated[str, PlainValidator(fields.choice(SCHEDULES)), WithJsonSchema({"enum": list(SCHEDULES)})] = (
        "auto"
    )
    """How the work is divided among the SMs. With auto, the cost model chooses for each call."""
    splits: Count | None = None
    """The parts that split_k cuts each tile's K into. Without it, the cost model chooses."""
    raster: Annotated[str, PlainValidator(fields.choice(RASTERS)), WithJsonSchema({"enum": list(RASTERS)})] = "auto"
    """The axis along which consecutive tiles lie."""
    swizzle: Count | None = None
    """How many tiles follow each other along that axis, before the order turns. By default a wave is square."""
    epilogue: Expression | None = None
    """A program over acc, or over gate and up, such as gelu(acc + bias[n])."""
    operands: OperandTypes = {}
    """The types of the epilogue's arrays. The default is the output's, and int32 for an index."""
    outputs: OutputTypes = {}
    """The types of the epilogue's named outputs. The default is the main output's, and fp32 for a reduction."""
    invariant: Flag = False
    """A reduction into [m] gives the same bits with any tile, so that an invariant library may choose among them."""
    backward: Flag = False
    """Also emits the kernels that its gradients take, under runtime.torch.wrap."""

    @classmethod
    def prefix_for(cls, op: str) -> str:
        """Several operations may have one kind of config."""
        return cls.PREFIX

    def orders(self) -> dict[str, str]:
        """The layouts of A and B."""
        return {"a": "row", "b": "col"}

    def is_empty(self) -> bool:
        """Whether it serves only K = 0."""
        return False

    def further_products(self) -> tuple[str, ...]:
        """The dtype of each that the epilogue adds to the sums."""
        return ()

    def template_name(self) -> str:
        return self.TEMPLATE

    def gather(self, skeleton: str) -> Gather | None:
        """None if A is a plain matrix."""
        return self.GATHERS.get(skeleton, Gather()) if self.GATHERS else None

    def add_loads(self, signature: Signature, geometry: Geometry) -> None:
        """Adds the parameters that follow A's, if the operation loads A in its own way."""

    def add_mainloop(self, signature: Signature, geometry: Geometry) -> None:
        """Adds those that follow B's."""
