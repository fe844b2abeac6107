"""A kernel for a C++ project. The runtime's plans for it are traced here, and the launcher is their arithmetic."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from cutlass_codegen.runtime.compile import toolchain
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.errors import ArgumentError

from ..errors import UsageError
from ..ops import helpers_of
from ..rehearsal import rehearse
from ..render import TEMPLATES, Design, render, render_file
from .arithmetic import Tables, Writer, symbols_in
from .launches import Parameters, Plan, parameters_of, plan_of
from .ranges import Case, Choices, Ranges, cover

# A choice that was made for other values of these still gives the right result.
VARYING = ("batch", "m", "n", "k", "tokens", "queries", "keys", "depth", "height", "width")
# CMake's own targets, its keywords where a target is named, and the libraries that CUDA links to.
_TAKEN_TARGETS = re.compile(
    "all|clean|help|install|preinstall|test|package|package_source|depend|edit_cache|rebuild_cache|codegen|cmake_.*"
    "|list_install_components|default_target|debug|optimized|general|phony|rt|dl|pthread|m|c|cuda.*|[A-Z_]+"
)


def files(design: Design, shapes: Sequence[Ranges], device: Device) -> dict[str, bytes]:
    kernel, choices, largest = design.kernel, Choices(), {key: x[-1] for key, x in shapes[0].items()}
    for key in (key for ranges in shapes for key, x in ranges.items() if len(x) > 1 and key not in VARYING):
        may = ", ".join(x for x in largest if x in VARYING)
        raise UsageError(f"--shape: {key} cannot be a range, as {may} can. Give a --shape for each of its values.")
    parameters = parameters_of(rehearse(kernel, largest, device), kernel, largest)
    plan = functools.partial(_checked_plan, design, device, parameters)
    cases = [(ranges, case) for ranges in shapes for case in cover(plan, symbols_in, ranges, choices)]
    launched = {launch.kernel for _, case in cases for launch in case.plan.launches}
    used, tables = [x for x in (design, *helpers_of(kernel)) if x.kernel in launched], Tables(choices)
    extents = parameters.extents()
    context = {
        "kernel": kernel,
        "target": f"{kernel.name}_kernel" if _TAKEN_TARGETS.fullmatch(kernel.name) else kernel.name,
        "kernels": [x.kernel for x in used],
        "arrays": parameters.arrays,
        "outputs": parameters.outputs,
        "extents": extents,
        "even": [x[-1] for name, x in extents.items() if name not in parameters.outputs and len(x) > 1],
        "shapes": shapes,
        "plans": [_in_cpp(ranges, case, tables) for ranges, case in cases],
        "tables": tables.used,
        "device": device,
        "early": kernel.launches_early,
        "cutlass": toolchain.header_folder("nvidia-cutlass"),
    }
    written = {
        f"{kernel.name}.h": render_file("export/launcher.h.j2", context),
        f"{kernel.name}.cpp": render_file("export/launcher.cpp.j2", context),
        "CMakeLists.txt": render_file("export/CMakeLists.txt.j2", context),
        **{f"include/codegen/{x}": (TEMPLATES / "export" / x).read_bytes() for x in ("launch.hpp", "sizes.hpp")},
    }
    sources = {f"kernels/{x.kernel.source_file}": _source(x, kernel.name) for x in used}
    return written | sources | dict(render(design).headers)


def _checked_plan(design: Design, device: Device, parameters: Parameters, shape: dict[str, Any]) -> Plan:
    try:
        return plan_of(design.kernel, device, parameters, shape)
    except ArgumentError as error:
        sizes = ",".join(f"{key}={size}" for key, size in shape.items())
        raise UsageError(f"'{design.kernel.name}' cannot take {sizes}: {error}") from None


def _in_cpp(ranges: Ranges, case: Case, tables: Tables) -> dict[str, Any]:
    writer = Writer(tables, (case.guards, case.plan))
    for guard in (x for x in case.guards if not writer.is_constant(x)):
        tested, fails_if = (guard.parts[0], "!=") if guard.form == "not {}" else (guard, "==")
        if isinstance(tested.value, bool):
            test = writer.write(tested) if tested is not guard else f"!{writer.write(guard, nested=True)}"
        else:
            test = f"{writer.write(tested, nested=True)} {fails_if} 0"
        writer.lines.append(f"if ({test}) return kOtherSizes;")
    writer.lines.append(f"bytes = {writer.write(case.plan.scratch_bytes)};")
    launches = [
        (x.kernel, writer.write(x.blocks), {name: writer.write(code) for name, code in x.arguments.items()})
        for x in case.plan.launches
    ]
    return {"ranges": ranges, "shape": case.shape, "lines": writer.lines, "launches": launches}


def _source(design: Design, owner: str) -> bytes:
    """With a function by which plain C++ finds the kernel."""
    source, symbol = render(design).source.decode(), design.kernel.launch.symbol
    if design.kernel.name != owner:  # several exports in one program each have their own helpers
        source, symbol = source.replace(f" {symbol}(", f" {owner}_{symbol}("), f"{owner}_{symbol}"
    scope = "".join(f"{name}::" for name in re.findall(r"^namespace ([\w:]+) \{$", source, re.MULTILINE)[-1:])
    entry = f"const void* {owner}_{design.kernel.name}_entry()"
    return f"{source}\n{entry} {{ return reinterpret_cast<const void*>(&{scope}{symbol}); }}\n".encode()
