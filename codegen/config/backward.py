"""`backward: true`: a kernel's derivative, and the other kernels that its gradients take."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core.errors import ArgumentError
from cutlass_codegen.runtime.dtypes import FLOATS
from cutlass_codegen.runtime.epilogue import MAIN, Epilogue
from cutlass_codegen.runtime.epilogue.derivative import SUMS, Derivative, derive, is_scattered
from cutlass_codegen.runtime.product import derivatives
from cutlass_codegen.runtime.product.spec import types_of

from ..errors import RuleError
from ..render import Design
from . import functions
from .fields import KernelConfig
from .functions import Function

# The keys of a GEMM that multiplies nothing, as a step does. Its tiles go row by row, as memory does.
EMPTY: dict[str, Any] = {"stages": 0, "empty": True, "raster": "along_n", "swizzle": 2**20}


class Companion(NamedTuple):
    suffix: str  # of its name
    keys: dict[str, Any]  # as a config holds them once they are checked
    preferred: Sequence[dict[str, Any]] = ()  # more keys, of which the first set that passes the rules is taken


Gradients = Callable[[Any, Design], Iterator[Companion]]  # that give those of an operation's own arrays


def derivative_of(design: Design, calls: Epilogue | None, own: Mapping[str, Function]) -> Derivative:
    """`calls` is the kernel's program, if it uses the config's functions.

    Tables such as RoPE's are left out. They seldom learn, and the forward pass would have to keep its sums for them.
    """
    types = types_of(design.kernel)
    if types.format.a.dtype not in FLOATS:
        raise RuleError("backward", f"a product of {types.format.a.dtype} has no gradients.")
    program, dialect = calls or types.formula, functions.dialect_with(epilogue.ANY, own)
    wanted = [name for name, dtype in types.operands if dtype in FLOATS and not is_scattered(program, name)]
    try:
        found = derive(
            program,
            derivatives.dtypes_of(types),
            [SUMS, *wanted],
            dialect=dialect,
            partials=lambda call: own[call.text].partials(call),
        )
    except ArgumentError as error:
        raise RuleError("backward", str(error)) from None
    if not found.incoming:
        raise RuleError("backward", "no output is fp16, bf16 or fp32, so none has a gradient.")
    return found


def with_derivative(design: Design, derivative: Derivative, own: Mapping[str, Function]) -> Design:
    """As with an epilogue, the manifest has each of the config's functions as its reference."""

    def expanded(source: str) -> str:
        calls = functions.parse(source, epilogue.ANY, own)
        return functions.expanded(calls, own) if calls else source

    steps = tuple(dataclasses.replace(x, program=expanded(x.program)) for x in derivative.steps)
    stored = dataclasses.asdict(dataclasses.replace(derivative, forward=expanded(derivative.forward), steps=steps))
    kernel = dataclasses.replace(design.kernel, spec=design.kernel.spec | {derivatives.KEY: stored})
    return dataclasses.replace(design, kernel=kernel)


def of_epilogue(config: KernelConfig, design: Design, derivative: Derivative) -> Iterator[Companion]:
    """A grouped product's steps are grouped too, so that they know each row's group."""
    types = types_of(design.kernel)
    if derivative.kept:
        keys = {key: x for key, x in config.given().items() if key not in ("name", "backward", *config.TILING)}
        keys |= {"epilogue": derivative.forward, "outputs": dict(types.outputs) | derivative.kept}
        yield Companion("forward", keys, [{key: x for key, x in config.given().items() if key in config.TILING}])

    dtypes = derivatives.dtypes_of(types) | derivative.kept
    dtypes |= {derivative.main: dtypes[MAIN], **{x: dtypes[name] for name, x in derivative.incoming.items()}}
    for index, step in enumerate(derivative.steps, 1):
        grouped = getattr(config, "GROUPED", False) and not (step.rows or step.columns)
        keys = {
            "op": design.kernel.op if grouped else "gemm",
            "dtype": dict.fromkeys("ab", derivatives.STEP_DTYPE),
            "epilogue": step.program,
            "outputs": step.outputs,
        }
        operands = {name: dtypes[name] for name in step.arrays}
        yield Companion(f"step{index}", keys | {"operands": operands}, [] if grouped else [EMPTY])
        dtypes |= step.outputs
