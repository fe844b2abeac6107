"""A kernel for a C++ project. The runtime plans each of its shapes here, and the launcher replays those plans."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from cutlass_codegen.runtime import Library
from cutlass_codegen.runtime.compile import toolchain
from cutlass_codegen.runtime.core import archs
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Kernel, Parameter
from cutlass_codegen.runtime.ops import Operation
from cutlass_codegen.runtime.planning import tensormap
from cutlass_codegen.runtime.planning.launch import HostScalar, Launch
from cutlass_codegen.runtime.planning.plan import Planner
from cutlass_codegen.runtime.planning.views import View, dense_strides

from .errors import UsageError
from .ops import OPERATIONS, helpers_of
from .ops.calls import Array
from .render import TEMPLATES, Design, render, render_file
from .resolver import Resolver

_CASTS = {"int32": "int({})", "int64": "int64_t({})", "float32": "float({})"}


def files(design: Design, shapes: Sequence[dict[str, int]], device: Device) -> dict[str, bytes]:
    kernel, helpers = design.kernel, helpers_of(design.kernel)
    if kernel.spec.get("group_size"):
        raise UsageError("a quantized kernel cannot be exported, because only the runtime packs its weights.")
    offered = [kernel, *(helper.kernel for helper in helpers)]
    planners = [_plan(offered, shape, device) for shape in shapes]
    launched = {launch.kernel for planner in planners for launch in planner.launches}
    call = OPERATIONS[kernel.op].call(kernel.spec, shapes[0])
    arrays = {**call.arrays, **{f"x_{name}": x for name, x in call.operands.items()}, "out": call.out}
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
    kernel, call = kernels[0], OPERATIONS[kernels[0].op].call(kernels[0].spec, shape)

    def plan(op: Operation, options: tuple[Any, ...], *_: Any) -> Planner:
        given = {**call.arrays, **call.operands, "out": call.out}
        *inputs, out = (_view(name, slot, x) if x else HostScalar(slot) for slot, (name, x) in enumerate(given.items()))
        assert isinstance(out, View)
        planner = Planner(
            device,
            device.sms,
            inputs,
            [out],
            lambda request: [x for x in kernels if x.op == request.op],
            lambda _: None,
        )
        op.plan(planner, tuple(call.operands), *options)
        return planner

    library = Library(Resolver(), compile=False, cache_dir=None, repack="allow")._variant(kernel.name, plan)
    planner: Planner = getattr(library, kernel.op)(*call.arrays.values(), **call.options)
    return planner


def _view(name: str, slot: int, array: Array) -> View:
    if array.order == "col":
        return _view(name, slot, Array((*array.shape[:-2], *array.shape[:-3:-1]), array.dtype)).transposed()
    return View(name, slot, 0, array.shape, dense_strides(array.shape), array.dtype, 0)


def _launch(launch: Launch, names: Sequence[str]) -> Mapping[str, Any]:
    arguments = {x.name: _argument(launch, x, names) for x in launch.kernel.launch.parameters}
    return {"kernel": launch.kernel, "blocks": launch.blocks, "arguments": arguments}


def _argument(launch: Launch, parameter: Parameter, names: Sequence[str]) -> str:
    """As a C++ expression of the parameter's size."""
    value = launch.values[parameter.name]
    if parameter.type in _CASTS:
        return names[value.slot] if isinstance(value, HostScalar) else _CASTS[parameter.type].format(value or 0)
    if not isinstance(value, View):
        return "CUtensorMap{}" if parameter.type == "tensor_map" else "nullptr"
    address = f"at({names[value.slot]}, {value.offset})" if value.offset else names[value.slot]
    if parameter.type == "pointer":
        return address
    parameter = dataclasses.replace(parameter, box=launch.boxes.get(parameter.name, parameter.box))
    described, walk = tensormap.describe(parameter, value), launch.walks.get(parameter.name)
    lists = [described.extents, described.strides, described.box, *(walk or ())]
    fields = [described.dtype, described.swizzle, described.promotion, str(described.small).lower()]
    fields += ["{" + ", ".join(map(str, items)) + "}" for items in lists]
    return f"maps.encode({address}, {{{', '.join(fields)}}})"
