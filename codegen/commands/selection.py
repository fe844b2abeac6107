"""The kernels and shapes that a command's arguments name."""

import re
from collections.abc import Sequence
from pathlib import Path

from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.errors import suggestion
from cutlass_codegen.runtime.core.manifest import Kernel

from ..config import loader
from ..designing import problems
from ..errors import UsageError
from ..ops import OPERATIONS
from ..render import Design

_SIZE = r"\s*([1-9][0-9]{0,8})\s*"


def designs_for(config: Path, name: str | None) -> list[Design]:
    """All of the config's, unless the one of this name was skipped."""
    loaded = loader.load(config)
    if reason := next((x for x in loaded.skipped if f"skipped '{name}':" in x), None):
        raise UsageError(reason)
    return loaded.designs


def designs_named(config: Path, name: str | None) -> list[Design]:
    """A kernel or a family, or with no name, all."""
    designs = designs_for(config, name)
    if chosen := [design for design in designs if name in (None, design.kernel.name, design.kernel.family)]:
        return chosen
    names = dict.fromkeys(design.kernel.family for design in designs)
    raise UsageError(f"{config} has no kernel named {name!r}. {suggestion(str(name), names)}")


def runnable(kernels: Sequence[Kernel], device: Device) -> list[Kernel]:
    """Says which others it leaves out."""
    chosen = [kernel for kernel in kernels if device.runs(kernel)]
    if kernels and not chosen:
        raise device.refusal(kernels)
    if others := sorted({kernel.arch for kernel in {*kernels} - {*chosen}}):
        print(f"Left out {len(kernels) - len(chosen)} for {', '.join(others)}, which {device.name} cannot run.")
    return chosen


def parse_shape(text: str) -> tuple[str, dict[str, int]]:
    """The operation that has these sizes, and all of them by name."""
    if re.fullmatch(rf"{_SIZE}([xX,]{_SIZE}){{2,3}}", text):
        sizes = dict(zip(("m", "n", "k", "batch"), re.findall(_SIZE, text), strict=False))
    elif re.fullmatch(rf"(\s*\w+\s*={_SIZE}(,|$))+", text):
        sizes = dict(re.findall(rf"(\w+)\s*={_SIZE}", text))
    else:
        raise UsageError(
            f"--shape {text!r}: expected positive sizes below 10^9, as in 4096x4096x1024 or heads=8,queries=1,keys=99."
        )
    op = max(OPERATIONS, key=lambda op: len(sizes.keys() & OPERATIONS[op].shapes.model_fields.keys()))
    known = OPERATIONS[op].shapes.model_fields
    if unknown := [key for key in sizes if key not in known]:
        raise UsageError(f"--shape {text!r}: {op} has no size '{unknown[0]}'. {suggestion(unknown[0], known)}")
    if missing := [key for key, field in known.items() if field.is_required() and key not in sizes]:
        raise UsageError(f"--shape {text!r}: {op} also needs {', '.join(missing)}.")
    return op, problems([OPERATIONS[op].shapes.model_validate(sizes)])[0]


def serving(kernels: Sequence[Kernel], text: str) -> tuple[list[Kernel], dict[str, int]]:
    """Those of the kernels that can run a `--shape`, and its sizes."""
    op, sizes = parse_shape(text)
    faults = {
        kernel: OPERATIONS[kernel.op].fault(kernel.spec, sizes)
        for kernel in kernels
        if kernel.op in OPERATIONS and OPERATIONS[kernel.op].shapes is OPERATIONS[op].shapes
    }
    if all(faults.values()):
        reason = next(iter(faults.values()), f"this is a problem for {op}, and no chosen kernel is one.")
        raise UsageError(f"--shape {text!r}: {reason}")
    return [kernel for kernel, fault in faults.items() if not fault], sizes


def shapes_by_kernel(kernels: Sequence[Kernel], texts: Sequence[str]) -> dict[Kernel, list[dict[str, int]]]:
    chosen: dict[Kernel, list[dict[str, int]]] = {}
    for able, sizes in (serving(kernels, text) for text in texts):
        for kernel in able:
            chosen.setdefault(kernel, []).append(sizes)
    return chosen
