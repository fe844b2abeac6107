"""Applies the rules to an attention config, and describes the kernel. The JIT's candidates come from here too."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.archs import HOPPER, skeleton_for
from cutlass_codegen.runtime.core.errors import DeviceError
from cutlass_codegen.runtime.core.manifest import Entry, Kernel
from cutlass_codegen.runtime.dtypes import FLOATS, FP8
from cutlass_codegen.runtime.epilogue import SCALARS, Epilogue
from cutlass_codegen.runtime.epilogue.adjoints import Partials
from cutlass_codegen.runtime.ops.attention import bind, masks
from cutlass_codegen.runtime.ops.attention.choose import AttentionRequest
from cutlass_codegen.runtime.ops.attention.dropout import Dropout
from cutlass_codegen.runtime.ops.attention.infer import MAX_HEAD_DIM, WIDE, result_dtype
from cutlass_codegen.runtime.ops.attention.schedule import Window
from cutlass_codegen.runtime.ops.attention.spec import SCORE, SEQUENCE_ARRAYS
from cutlass_codegen.runtime.product.ports import OperandData, ScalarOperand
from cutlass_codegen.runtime.product.scales import Scales

from ... import designing
from ...abi import Signature
from ...config.backward import Companion
from ...errors import RuleError
from ...language import cpp
from ...render import CPP_TYPES, Design
from ...targets.product import Extents, times
from .config import Config, SharedConfig
from .rules import RULES, decoding, wide
from .rules.shared import MAX_STAGES, Budget, Geometry

_NOT_SHARED = ("name", "stages", "template", "params")


def design(config: Config, family: str) -> Design:
    if config.backward and ({config.dtype, config.kv_dtype} & {*FP8} or config.head_dim > MAX_HEAD_DIM):
        raise RuleError("backward", f"attention has one in fp16 and bf16, at head sizes up to {MAX_HEAD_DIM}.")
    geometry, budget = _fit(config)
    score = epilogue.parse(config.score, SCORE)
    spec = shared_keys(config, score, geometry.head_dim_v) | {"layout": {"v": "row", **config.layout}}
    spec |= {"tile": geometry.tile, "warps": geometry.warps, "stages": budget.stages}
    spec |= {"kv_dtype": geometry.kv_dtype} if geometry.scaled else {}
    spec |= {"wide_v": True} if config.wide_v else {}
    signature = _signature(geometry, score, spec)
    entry = Entry(
        f"attention_{config.name}", budget.threads, 1, budget.shared_bytes, tuple(signature.parameters), budget.resident
    )
    context = {
        "struct": designing.struct_name(family, "Attention"),
        "budget": budget,
        "geometry": geometry,
        "folder": skeleton_for(config.target),
        "score": score,
        **written_as(score),
        "written_as": written_as,
    }
    kernel = Kernel(config.name, family, "attention", config.target, spec, entry, "attention.cu.j2")
    return Design(kernel, signature, context)


def shared_keys(config: SharedConfig, score: Epilogue, head_dim_v: int) -> dict[str, Any]:
    """Those of a spec that the backward pass has too."""
    for key in (key for key in ("mask", "dropout") if getattr(config, key) and key in dict(score.operands)):
        raise RuleError(key, f"the score has an operand named {key}, which {key}= would be taken for. Rename it.")
    return {
        "dtype": config.dtype,
        "head_dim": config.head_dim,
        "head_dim_v": head_dim_v,
        "causal": config.causal,
        "score": score.text,
        "operands": designing.operand_types(score, SCORE, config.operands, result_dtype(config.dtype)),
        "shapes": designing.problems(config.shapes),
        **{key: True for key in ("mask", "dropout") if getattr(config, key)},
    }


def gradient_kernels(config: Config, forward: Design) -> Iterator[Companion]:
    """The score's arrays have a kernel of their own, since it is slower and most calls want none of their gradients."""
    keys = {key: x for key, x in config.given().items() if key in SharedConfig.model_fields and key not in _NOT_SHARED}
    keys |= {"op": "attention_backward", "score": forward.context["source"]}
    yield Companion("backward", keys)
    if arrays := tuple(name for name, dtype in forward.kernel.spec["operands"].items() if dtype in FLOATS):
        yield Companion("backward_operands", keys | {"gradients": arrays})


def helpers(spec: dict[str, Any]) -> list[str]:
    masking = ("pack_mask", "mark_keys", "list_blocks") * ("mask" in spec)
    return ["repack", *masking, *["widen"] * (spec["dtype"] in FP8)]


def advice(config: Config, key: str) -> str:
    if key == "arch":
        return ""
    options = {
        "tile": list(itertools.product((*range(64, 257, 64), 32, 16), range(16, 257, 16))),
        "warps": _rules(config).WARPS,
    }
    return designing.advice(config, key, _fit, options, MAX_STAGES)


def tunings(config: Config) -> list[dict[str, Any]]:
    return _geometry(config).tunings()


def candidates(request: AttentionRequest, arch: str, sms: int) -> Sequence[Design]:
    """One each for long sequences, for short or causal ones, and for decoding. An encoder may get more."""
    if request.head_dim > MAX_HEAD_DIM and arch != HOPPER:
        raise DeviceError(
            f"attention with heads of {request.head_dim} needs {HOPPER}, and these kernels are for {arch}."
        )
    arch = arch.removesuffix("a") if request.needs_portable else arch
    if request.dtype in FP8 and arch != HOPPER:
        raise DeviceError(
            f"a q of {request.dtype} needs the kernels of {HOPPER}, and those need pages of a multiple of 4 keys."
            f" These are for {arch}."
        )
    return _candidates(arch, dataclasses.replace(request, sinks=False, page_run=4, v_layouts=(), usable_v=()))


@functools.lru_cache(maxsize=1024)
def _candidates(arch: str, request: AttentionRequest) -> tuple[Design, ...]:
    keys: dict[str, Any] = {
        x: getattr(request, x) for x in ("dtype", "kv_dtype", "mask", "dropout", "head_dim", "head_dim_v", "score")
    }
    keys |= {"layout": {"v": request.v_layout}, "operands": dict(request.operands)}
    base = Config.model_construct(name="", op="attention", arch=arch, **keys)
    words = words_for(request, dict(request.operands))

    def legal(tiles: Iterable[Extents], wide_v: bool = False, shallow: bool = False) -> Iterator[Design]:
        for tile in tiles:
            own = "wide_v" * wide_v, times(tile), "shallow" * shallow, designing.arch_tag(arch)
            name = "_".join(filter(None, [*words, *own]))
            update = {"name": name, "tile": tile, "wide_v": wide_v, "stages": 2 if shallow else "auto"}
            with contextlib.suppress(RuleError):
                yield design(base.model_copy(update=update), name)

    tiles = _geometry(base).tiles
    designs = [next(legal(x), None) for x in (tiles("long"), tiles("short"), tiles("decode"))]
    if not request.invariant:
        if not request.causal and tiles("encoder"):
            designs += [*legal(tiles("encoder")), next(legal(tiles("short"), shallow=True), None)]
        if arch == HOPPER and request.kv_dtype:
            designs += legal(_geometry(base.model_copy(update={"tile": (decoding.ROWS, 0)})).tiles("decode"))
        if request.dtype in FP8 and not request.paged:
            wide_tiles = dataclasses.replace(_geometry(base), wide_v=True).tiles
            designs += [next(legal(x, True), None) for x in (wide_tiles("long"), wide_tiles("short"))]
    elif short := designs[1]:  # they must all take its keys at a time
        designs = [short, *legal((x.kernel.spec["tile"][0], short.kernel.spec["tile"][1]) for x in designs if x)]
    return tuple({found.kernel.name: found for found in designs if found}.values())


def words_for(request: AttentionRequest, operands: Mapping[str, str]) -> list[str]:
    """The start of the name of a JIT's kernel."""
    sizes = f"d{request.head_dim}" + f"v{request.head_dim_v}" * (request.head_dim_v != request.head_dim)
    words = [request.dtype, request.kv_dtype or "", sizes, *["vcol"] * (request.v_layout == "col")]
    words += ["masked"] * request.mask + ["dropout"] * request.dropout
    return words + [designing.formula_tag(request.score, operands)] * (request.score != "s")


def _rules(config: Config) -> type[Geometry]:
    if max(config.head_dim, config.head_dim_v or 0) <= MAX_HEAD_DIM:
        decodes = config.target == HOPPER and config.tile[:1] == (decoding.ROWS,)
        return decoding.Geometry if decodes else RULES[skeleton_for(config.target)]
    if config.target != HOPPER:
        raise RuleError(
            "arch", f"head sizes over {MAX_HEAD_DIM} need {HOPPER}. The portable kernel has no room for them."
        )
    return wide.Geometry


def _geometry(config: Config) -> Geometry:
    """With what the config gives, which the rules have not seen."""
    if config.dtype not in ("fp16", "bf16", *FP8):
        raise RuleError("dtype", f"attention takes fp16, bf16, e4m3 or e5m2, not {config.dtype}.")
    if config.dtype in FP8 and config.target != HOPPER:
        raise RuleError(
            "arch", f"a Q of {config.dtype} needs {HOPPER}. Elsewhere only K and V can be fp8, by kv_dtype."
        )
    if (kv_dtype := config.kv_dtype or config.dtype) not in (config.dtype, *FP8):
        raise RuleError("kv_dtype", f"beside {config.dtype}, K and V are that, e4m3 or e5m2, and not {kv_dtype}.")
    if config.wide_v and config.dtype not in FP8:
        raise RuleError("wide_v", f"it is for a Q of fp8, and this one is {config.dtype}.")
    score = epilogue.parse(config.score, SCORE)
    # fp8 is widened to fp16 in one instruction, and to bf16 in several.
    sizes = (
        "fp16" if config.dtype in FP8 else config.dtype,
        config.head_dim,
        config.head_dim_v or min(config.head_dim, WIDE),
    )
    by_rows, operands = config.layout.get("v", "row") == "row", None if score.text == "s" else len(score.arrays)
    return _rules(config)(
        config.target,
        config.tile,
        config.warps,
        config.stages,
        *sizes,
        by_rows,
        operands,
        kv_dtype,
        config.mask,
        config.dtype,
        config.dropout,
        config.wide_v,
    )


def _fit(config: Config) -> tuple[Geometry, Budget]:
    """Fills in the tile and warps that the config leaves out, with the first that pass the rules."""
    given = _geometry(config)
    tiles = [config.tile] if config.tile else given.tiles("causal" if config.causal else "long")
    choices = itertools.product(tiles, [config.warps] if config.warps else given.WARPS)
    geometries = (dataclasses.replace(given, tile=tile, warps=warps) for tile, warps in choices)
    return designing.first_legal(geometries, lambda x: x.budget(), chose_warps=bool(config.warps))


def written_as(score: Epilogue, partials: Partials | None = None) -> dict[str, Any]:
    return {"expression": cpp.Writer(score, {}).write(score.tree), "source": score.text}


def _signature(geometry: Geometry, score: Epilogue, spec: dict[str, Any]) -> Signature:
    signature = Signature()
    for name in "qkv":
        geometry.add_input(signature, name)
    for name in geometry.scaled:
        signature.add(Scales, prefix=name)
    signature.add(bind.Output, prefix="out", element=CPP_TYPES[result_dtype(geometry.q_dtype)])
    signature.add(bind.Output, prefix="lse", element="float")
    signature.add(bind.Softmax, Window).add(bind.Sinks).add(bind.Sizes, bind.Pages)
    signature.add(bind.Tiles).add(bind.Cuts, bind.Tickets).add(bind.Partials)
    add_options(signature, score, spec, SEQUENCE_ARRAYS)
    return signature


def add_options(signature: Signature, score: Epilogue, spec: dict[str, Any], sequences: Sequence[str]) -> None:
    """The parameters that the backward pass has too."""
    for name in sequences:
        signature.add(bind.IndexArray, prefix=name)
    if "mask" in spec:
        signature.add(masks.Bits).add(masks.Lists)
    if "dropout" in spec:
        signature.add(Dropout)
    for name, kind in score.operands:
        groups: list[type] = [ScalarOperand if kind == "scalar" else OperandData]
        groups += [bind.OperandStrides] if kind not in SCALARS else []
        groups += [bind.OperandKeys] if "j" in kind else []
        signature.add(*groups, prefix=name, element=CPP_TYPES.get(spec["operands"].get(name, ""), ""))
