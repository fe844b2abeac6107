"""The config of attention's backward pass, and the kernel that it describes."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import PlainValidator

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.archs import HOPPER_SKELETON, skeleton_for
from cutlass_codegen.runtime.core.errors import ArgumentError, suggestion
from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.dtypes import FLOATS
from cutlass_codegen.runtime.epilogue import MAIN, SCALARS, Epilogue, Node, Statement
from cutlass_codegen.runtime.epilogue.adjoints import ZERO, Forward, Partials, Sweep
from cutlass_codegen.runtime.epilogue.tape import Names
from cutlass_codegen.runtime.ops.attention import bind as forward
from cutlass_codegen.runtime.ops.attention.infer import MAX_HEAD_DIM
from cutlass_codegen.runtime.ops.attention.schedule import Window
from cutlass_codegen.runtime.ops.attention.spec import SCORE
from cutlass_codegen.runtime.ops.attention_backward import bind, chains
from cutlass_codegen.runtime.ops.attention_backward.choose import Request
from cutlass_codegen.runtime.ops.attention_backward.infer import SEQUENCE_ARRAYS

from ... import designing
from ...abi import Signature
from ...config import fields
from ...config.fields import Flag, Name
from ...errors import RuleError
from ...language import cpp
from ...render import CPP_TYPES, Design
from ...targets.product import times
from ..attention import design as forward_design
from ..attention.config import SharedConfig
from .rules import MAX_STAGES, RULES, Budget, Chained, Geometry

OP = "attention_backward"


class Config(SharedConfig):
    """The gradients of attention. `backward: true` on an attention kernel makes one of these."""

    TILING: ClassVar = ("tile", "stages", "chained", "programmatic_launch")
    SWEEPABLE: ClassVar = ("dtype", "mask", "dropout", "head_dim", "head_dim_v", *TILING, "causal", "arch")

    tile: Annotated[tuple[int, ...], PlainValidator(fields.extents((128, 64))), fields.extents_schema(2)] = ()
    """The queries or keys that a block sums for, and those of the other side that it takes at a time."""
    chained: Flag | None = None
    """On sm_90a, tiles of keys also give Q's gradient, which saves two products. By default they do if they can."""
    gradients: tuple[Name, ...] = ()
    """The arrays of the score that it also gives gradients for."""


class Slopes(NamedTuple):
    incoming: str  # the name of the score's gradient
    lines: list[str]  # of C++


def design(config: Config, family: str) -> Design:
    geometry, budget = _fit(config)
    score = epilogue.parse(config.score, SCORE)
    keys = forward_design.shared_keys(config, score, geometry.head_dim_v)
    gradients, kinds = tuple(sorted({*config.gradients})), dict(score.operands)
    for name in (x for x in gradients if keys["operands"].get(x) not in FLOATS):
        floats = [x for x, dtype in keys["operands"].items() if dtype in FLOATS]
        raise RuleError("gradients", f"'{name}' is no floating-point array of the score. {suggestion(name, floats)}")
    spec = keys | {"layout": {"v": "row"}, "tile": geometry.tile, "warps": (geometry.tile[0] // 16, 1)}
    spec |= {"stages": budget.stages, "gradients": gradients, "together": budget.together}
    spec["chained"] = isinstance(geometry, Chained)
    signature = _signature(geometry, score, spec)
    sizes = budget.threads, 1, budget.shared_bytes
    context = {
        "struct": designing.struct_name(family, "Gradients"),
        "budget": budget,
        "geometry": geometry,
        "folder": skeleton_for(config.target),
        "score": score,
        "by_key": sum(1 << index for index, x in enumerate(gradients) if kinds[x] not in SCALARS and "j" in kinds[x]),
        **_written_as(gradients, score, lambda call: ()),
        "written_as": functools.partial(_written_as, gradients),
    }
    entry = Entry(f"{OP}_{config.name}", *sizes, tuple(signature.parameters), budget.resident)
    return Design(Kernel(config.name, family, OP, config.target, spec, entry, f"{OP}.cu.j2"), signature, context)


def advice(config: Config, key: str) -> str:
    return (
        designing.advice(config, key, _fit, {"tile": _geometry(config).tiles()}, MAX_STAGES)
        if key in ("tile", "stages")
        else ""
    )


def tunings(config: Config) -> list[dict[str, Any]]:
    kinds = {x: _geometry(config.model_copy(update={"chained": x, "tile": ()})) for x in (None, False)}
    return [{"tile": tile, "chained": chained} for chained, x in kinds.items() for tile in x.tiles()]


def candidates(request: Request, arch: str, sms: int) -> Sequence[Design]:
    keys = {
        x: getattr(request, x) for x in ("dtype", "mask", "dropout", "head_dim", "head_dim_v", "score", "gradients")
    }
    words = ["d", *forward_design.words_for(request, dict(request.operands) | dict.fromkeys(request.gradients, "d"))]
    plain = Config.model_construct(name="", op=OP, arch=arch, operands=dict(request.operands), **keys)
    found = []
    for config in (
        plain.model_copy(update={"chained": chained}) for chained in (True, False)[not request.both_sides :]
    ):
        with contextlib.suppress(RuleError):
            own = times(_fit(config)[0].tile), "chained" * bool(config.chained), designing.arch_tag(arch)
            name = "_".join(filter(None, [*words, *own]))
            found.append(design(config.model_copy(update={"name": name}), name))
    return found


def _geometry(config: Config) -> Geometry:
    if config.dtype not in ("fp16", "bf16"):
        raise RuleError("dtype", f"attention has a backward pass in fp16 and bf16, and not in {config.dtype}.")
    if max(config.head_dim, config.head_dim_v or 0) > MAX_HEAD_DIM:
        raise RuleError("head_dim", f"the backward pass takes head sizes up to {MAX_HEAD_DIM}.")
    score = epilogue.parse(config.score, SCORE)
    kind, sizes = skeleton_for(config.target), (config.head_dim, config.head_dim_v or config.head_dim)
    operands = None if score.text == "s" else len(score.arrays) + len(config.gradients)
    keys = config.target, config.tile, config.stages, config.dtype, *sizes, operands, config.mask, config.dropout
    if config.chained and kind != HOPPER_SKELETON:
        raise RuleError("chained", "only sm_90a has chained kernels.")
    if config.chained is None and kind == HOPPER_SKELETON:
        with contextlib.suppress(RuleError):
            dataclasses.replace(chained := Chained(*keys), tile=config.tile or chained.tiles()[0]).budget()
            return chained
    return (Chained if config.chained else RULES[kind])(*keys)


def _fit(config: Config) -> tuple[Geometry, Budget]:
    """A tile at which the gradients of K and V go together comes first, since that saves a product."""
    given = _geometry(config)
    geometries = [dataclasses.replace(given, tile=tile) for tile in ([config.tile] if config.tile else given.tiles())]
    for geometry in (x for x in geometries if x.tile[0] == geometries[0].tile[0] and x.tile[1] >= 32):
        with contextlib.suppress(RuleError):
            if (budget := geometry.budget()).together:
                return geometry, budget
    return designing.first_legal(geometries, lambda x: x.budget(), chose_warps=False)


def _written_as(gradients: Sequence[str], score: Epilogue, partials: Partials) -> dict[str, Any]:
    tape, names, kinds = Forward(score), Names(dict(score.operands)), dict(score.operands)
    incoming, leaves = names.new("gradient"), [Node("term", text="s"), *(Node(kinds[x], text=x) for x in gradients)]
    try:
        sweep = Sweep(tape, {MAIN: incoming}, leaves, names, lambda x: x, partials)
    except ArgumentError as error:
        raise RuleError("score", str(error)) from None
    results = [Statement(Node("element", text=str(at)), sweep.gradient(x) or ZERO) for at, x in enumerate(leaves)]
    program = Epilogue(tuple(tape.tape.written(results, {}, names.taken)))
    lines = [
        (f"const float x_{x.name}" if x.kind == "local" else f"found[{x.name}]")
        + f" = {cpp.Writer(program, {}).write(x.value)};"
        for x in program.statements
    ]
    return forward_design.written_as(score, partials) | {"slopes": Slopes(incoming, lines)}


def _signature(geometry: Geometry, score: Epilogue, spec: dict[str, Any]) -> Signature:
    signature = Signature()
    for name in ("q", "k", "v", "dout"):
        geometry.add_input(signature, name)
    signature.add(forward.Output, prefix="totals", element="float2")
    for name in ("dq", "dk", "dv"):
        signature.add(forward.Output, prefix=name, element=CPP_TYPES[geometry.dtype])
    for name in spec["gradients"]:
        signature.add(forward.Output, prefix=f"gradient_{name}", element="float")
    signature.add(forward.Softmax, Window, bind.Sizes)
    for index in range(bind.SHARES):
        signature.add(bind.Share, prefix=str(index), same_line=index > 0)
    forward_design.add_options(signature, score, spec, SEQUENCE_ARRAYS)
    return signature.add(chains.Chains) if spec["chained"] else signature
