"""A kernel for a C++ project. The runtime plans each of its shapes here, and the launcher replays those plans."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from cutlass_codegen.runtime.compile import toolchain
from cutlass_codegen.runtime.core import archs, tensormap
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Kernel, Parameter
from cutlass_codegen.runtime.planning.arguments import HostScalar
from cutlass_codegen.runtime.planning.operation import Operation
from cutlass_codegen.runtime.planning.plan import call_of, run_steps
from cutlass_codegen.runtime.planning.planner import Launch, Planner
from cutlass_codegen.runtime.planning.views import Layout, View, dense_strides

from .checks.calls import Array
from .errors import UsageError
from .ops import OPERATIONS, helpers_of
from .prebuilt import Built, library_of
from .render import TEMPLATES, Design, render, render_file

_CASTS = {"int32": "int({})", "int64": "int64_t({})", "float32": "float({})"}
# CMake's own targets, its keywords where a target is named, and the libraries that CUDA links to.
_TAKEN_TARGETS = re.compile(
    "all|clean|help|install|preinstall|test|package|package_source|depend|edit_cache|rebuild_cache|codegen|cmake_.*"
    "|list_install_components|default_target|debug|optimized|general|phony|rt|dl|pthread|m|c|cuda.*|[A-Z_]+"
)


def files(design: Design, shapes: Sequence[dict[str, int]], device: Device) -> dict[str, bytes]:
    kernel, helpers = design.kernel, helpers_of(design.kernel)
    if kernel.spec.get("group_size"):
        raise UsageError("a quantized kernel cannot be exported, because only the runtime packs its weights.")
    offered = [kernel, *(helper.kernel for helper in helpers)]
    planners = [_plan(offered, shape, device) for shape in shapes]
    launched = {launch.kernel for planner in planners for launch in planner.launches}
    call = OPERATIONS[kernel.op].call(kernel.spec, shapes[0])
    arrays = {**call.arrays, **{f"x_{name}": x for name, x in call.operands.items()}, **call.outputs}
    names = [*arrays, "scratch"]
    plans = [
        {
            "shape": shape,
            "scratch_bytes": planner.scratch_bytes,
            "launches": [_launch(x, names) for x in planner.launches],
        }
        for shape, planner in zip(shapes, planners, strict=True)
    ]
    used = [x for x in (design, *helpers) if x.kernel in launched]
    context = {
        "kernel": kernel,
        "target": f"{kernel.name}_kernel" if _TAKEN_TARGETS.fullmatch(kernel.name) else kernel.name,
        "kernels": [x.kernel for x in used],
        "arrays": arrays,
        "plans": plans,
        "sms": device.sms,
        "early": archs.launches_early(kernel.arch),
    }
    context["cutlass"] = toolchain.header_folder("nvidia-cutlass")
    written = {
        f"{kernel.name}.h": render_file("export/launcher.h.j2", context),
        f"{kernel.name}.cpp": render_file("export/launcher.cpp.j2", context),
        "CMakeLists.txt": render_file("export/CMakeLists.txt.j2", context),
        "include/codegen/launch.hpp": (TEMPLATES / "export/launch.hpp").read_bytes(),
    }
    return (
        written
        | {f"kernels/{x.kernel.source_file}": _source(x, kernel.name) for x in used}
        | dict(render(design).headers)
    )


def _source(design: Design, owner: str) -> bytes:
    """With a function by which plain C++ finds the kernel."""
    source, symbol = render(design).source.decode(), design.kernel.launch.symbol
    if design.kernel.name != owner:  # several exports in one program each have their own helpers
        source, symbol = source.replace(f" {symbol}(", f" {owner}_{symbol}("), f"{owner}_{symbol}"
    scope = "".join(f"{name}::" for name in re.findall(r"^namespace ([\w:]+) \{$", source, re.MULTILINE)[-1:])
    entry = f"const void* {owner}_{design.kernel.name}_entry()"
    return f"{source}\n{entry} {{ return reinterpret_cast<const void*>(&{scope}{symbol}); }}\n".encode()


def _plan(kernels: Sequence[Kernel], shape: dict[str, int], device: Device) -> Planner:
    """Goes through the library's own method, so that the options are as the operation expects them."""
    kernel, library = kernels[0], library_of([Built(x) for x in kernels])
    call, planner = (
        OPERATIONS[kernel.op].call(kernel.spec, shape),
        Planner(library._store, device, device.sms, kernel.name),
    )
    planner.may_load = False

    def plan(op: Operation, name: str, options: Any, *_: Any) -> None:
        given = {**call.arrays, **call.operands, **call.outputs}
        layouts = [array and _layout(array) for array in given.values()]
        run_steps(op, call_of(op, options, [*given], layouts, len(given) - len(call.outputs), name, [kernel]), planner)

    getattr(library._variant(kernel.name, plan), kernel.op)(*call.arrays.values(), **call.options)
    return planner


def _layout(array: Array) -> Layout:
    strides = dense_strides(array.shape)
    if array.order == "col":
        strides = (*strides[:-2], 1, array.shape[-2])
    return Layout(array.shape, strides, array.dtype, 0, 0)


def _launch(launch: Launch, names: Sequence[str]) -> Mapping[str, Any]:
    arguments = {x.name: _argument(launch, x, names) for x in launch.kernel.launch.parameters}
    return {"kernel": launch.kernel, "blocks": launch.blocks, "arguments": arguments}


def _argument(launch: Launch, parameter: Parameter, names: Sequence[str]) -> str:
    """As a C++ expression of the parameter's size."""
    value = launch.values[parameter.name]
    if isinstance(value, HostScalar):
        return names[value.slot]
    if isinstance(value, View):
        return f"at({names[value.slot]}, {value.offset})" if value.offset else names[value.slot]
    if isinstance(value, int | float):
        return _CASTS[parameter.type].format(value + 0)  # which makes a bool a number
    if value is None or not value.used:
        return "CUtensorMap{}" if parameter.type == "tensor_map" else "nullptr"
    encoder, (extents, strides) = tensormap.Encoder(*tensormap.Encoder.key(parameter)), value.axes()
    fields = [x.name for x in (encoder.dtype, encoder.swizzle, encoder.promotion(strides))]
    fields.append(str(encoder.is_small(extents, strides)).lower())
    lists = [extents, strides, value.box or parameter.box or (), *(value.walk or ())]
    fields += ["{" + ", ".join(map(str, items)) + "}" for items in lists]
    address = _argument(launch._replace(values={parameter.name: value.view}), parameter, names)
    return f"maps.encode({address}, {{{', '.join(fields)}}})"
