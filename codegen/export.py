"""A kernel for a C++ project. The runtime plans each of its shapes here, and the launcher replays those plans."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cutlass_codegen.runtime.compile import toolchain
from cutlass_codegen.runtime.core import tensormap
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Parameter
from cutlass_codegen.runtime.dtypes import ALL_DTYPES
from cutlass_codegen.runtime.epilogue import MAIN
from cutlass_codegen.runtime.planning.arguments import HostScalar, fields
from cutlass_codegen.runtime.planning.planner import Launch
from cutlass_codegen.runtime.planning.views import ALIGNMENT, View
from cutlass_codegen.runtime.product.ports import Aligned, IndexedAxis, OperandBatches, axis_prefix

from .checks.calls import Array
from .errors import UsageError
from .ops import OPERATIONS, helpers_of
from .rehearsal import rehearse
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
    for key in kernel.spec.keys() & {"scales", "kv_dtype", "mask"}:
        raise UsageError(f"a kernel with {key} cannot be exported. Launch it with the runtime.")
    planners = [rehearse(kernel, shape, device) for shape in shapes]
    launched = {launch.kernel for planner in planners for launch in planner.launches}
    call = OPERATIONS[kernel.op].call(kernel.spec, shapes[0])
    outputs = {name if name == MAIN else f"x_{name}": x for name, x in call.outputs.items()}
    arrays = {**call.arrays, **{f"x_{name}": x for name, x in call.operands.items()}, **outputs}
    free = {name: x for name, x in {**call.operands, **call.outputs}.items() if x and x.free_axes}
    names = [*arrays, "scratch"]
    plans = [
        {
            "shape": shape,
            "scratch_bytes": planner.scratch_bytes,
            "launches": [_launch(x, names, free) for x in planner.launches],
        }
        for shape, planner in zip(shapes, planners, strict=True)
    ]
    used = [x for x in (design, *helpers) if x.kernel in launched]
    context = {
        "kernel": kernel,
        "target": f"{kernel.name}_kernel" if _TAKEN_TARGETS.fullmatch(kernel.name) else kernel.name,
        "kernels": [x.kernel for x in used],
        "arrays": arrays,
        "outputs": outputs,
        "extents": {f"x_{name}": _extents(name, x) for name, x in free.items()},
        "even": [_extents(name, x)[-1] for name, x in free.items() if name in call.operands and x.free_axes > 1],
        "plans": plans,
        "sms": device.sms,
        "early": kernel.launches_early,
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


def _extents(name: str, array: Array) -> list[str]:
    """The launcher's parameters for the axes of an array with computed indices. The kernel's have the same names."""
    return [fields(IndexedAxis, axis_prefix(name, axis))[0].parameter for axis in range(array.free_axes)]


def _free_arguments(launch: Launch, name: str, array: Array) -> Iterator[tuple[str, str]]:
    """Those that follow from the extents that the launcher is given."""
    extents = _extents(name, array)
    for axis, extent in enumerate(extents):
        yield extent, extent
        yield (
            fields(IndexedAxis, axis_prefix(name, axis))[1].parameter,
            " * ".join(["int64_t(1)", *extents[axis + 1 :]]),
        )
    if launch.values.get(batch_stride := fields(OperandBatches, name)[0].parameter):
        yield batch_stride, " * ".join(["int64_t(1)", *extents])
    if launch.values.get(aligned := fields(Aligned, name)[0].parameter):
        yield aligned, f"int({extents[-1]} % {ALIGNMENT // ALL_DTYPES[array.dtype].size} == 0)"


def _launch(launch: Launch, names: Sequence[str], free: Mapping[str, Array]) -> Mapping[str, Any]:
    given = {key: text for name, array in free.items() for key, text in _free_arguments(launch, name, array)}
    arguments = {x.name: given.get(x.name) or _argument(launch, x, names) for x in launch.kernel.launch.parameters}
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
    members = [x.name for x in (encoder.dtype, encoder.swizzle, encoder.promotion(strides))]
    members.append(str(encoder.is_small(extents, strides)).lower())
    lists = [extents, strides, value.box or parameter.box or (), *(value.walk or ())]
    members += ["{" + ", ".join(map(str, items)) + "}" for items in lists]
    address = _argument(launch._replace(values={parameter.name: value.view}), parameter, names)
    return f"maps.encode({address}, {{{', '.join(members)}}})"
