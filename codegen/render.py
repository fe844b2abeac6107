"""Renders a designed kernel into a program: its source, and our headers."""

import functools
import importlib
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import jinja2.sandbox
from jinja2 import nodes

from cutlass_codegen.runtime.core.errors import suggestion
from cutlass_codegen.runtime.core.files import with_lf
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.core.program import Program

from .abi import Signature
from .errors import RuleError

TEMPLATES = Path(str(importlib.import_module("cutlass_codegen.templates").__file__)).parent
CPP_TYPES = {
    "fp16": "half_t",
    "bf16": "bfloat16_t",
    "fp32": "float",
    "tf32": "tfloat32_t",
    "e4m3": "float_e4m3_t",
    "e5m2": "float_e5m2_t",
    "int8": "int8_t",
    "int32": "int",
    "int64": "int64_t",
    "bool": "bool",
}
_FOLDERS = [TEMPLATES / "ops", TEMPLATES / "helpers", TEMPLATES]  # in which a template is looked for by name


@dataclass(frozen=True)
class Design:
    """A kernel that has passed the rules, and all that its template needs."""

    kernel: Kernel
    signature: Signature
    context: dict[str, Any]
    headers: Mapping[str, bytes] | None = None  # if there are more than ours
    own: Path | None = None  # where its template is, if it is not one of ours


@functools.cache
def _environment(own: Path | None = None) -> jinja2.Environment:
    """A template of the config's also finds those in its `own` folder, and cannot reach into Python."""
    environment = (jinja2.sandbox.SandboxedEnvironment if own else jinja2.Environment)(
        loader=jinja2.FileSystemLoader([*_FOLDERS, own] if own else _FOLDERS, "utf-8-sig"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=bool(own),
        finalize=(lambda value: str(value).lower() if isinstance(value, bool) else value) if own else None,
    )
    environment.filters["cpp_type"] = CPP_TYPES.__getitem__
    environment.filters["static"] = _static_integers
    environment.globals["braces"] = _braces
    return environment


def _braces(*items: object) -> str:
    """A C++ initialiser, without the items that are empty. Literal braces are hard to read beside Jinja's own."""
    return "{" + ", ".join(filter(None, map(str, items))) + "}"


def _static_integers(values: tuple[int, ...]) -> str:
    """CuTe names only some of its integers."""
    named = (*range(11), 12, 16, 24, 32, 64, 96, 128, 192, 256)
    return ", ".join(f"_{value}" if value in named else f"Int<{value}>" for value in values)


@functools.cache
def headers() -> dict[str, bytes]:
    files = sorted(file for file in (TEMPLATES / "include").rglob("*") if file.suffix in (".cuh", ".hpp"))
    return {file.relative_to(TEMPLATES).as_posix(): with_lf(file.read_bytes()) for file in files}


def render(design: Design) -> Program:
    kernel = design.kernel
    values = {"kernel": kernel, "signature": design.signature.lines, "args": design.signature.members, **design.context}
    source = _render_own(design.own, values).encode() if design.own else render_file(kernel.template, values)
    return Program(kernel.name, kernel.arch, source, design.headers or headers(), template=kernel.template)


def render_file(template: str, values: Mapping[str, Any]) -> bytes:
    return _environment().get_template(template).render(values).encode()


def _check_extension(path: Path, base: str) -> None:
    """Jinja silently drops whatever the template that is extended has no place for."""
    body = _environment().parse(path.read_text("utf-8-sig")).body
    if not any(isinstance(x, nodes.Extends) and getattr(x.template, "name", None) == "base" for x in body):
        return
    known = {*_environment().get_template(base).blocks}
    known |= {*_environment().get_template("gemm.cu.j2").blocks} if "mainloop" in known else set()
    for node in body:
        if isinstance(node, nodes.Block) and node.name not in known:
            raise ValueError(f"{base} has no block '{node.name}'. {suggestion(node.name, sorted(known))}")
        if isinstance(node, nodes.Output) and any(getattr(x, "data", "x").strip() for x in node.nodes):
            raise ValueError(f"the text on line {node.lineno} is outside every block, and would be dropped")


def _render_own(path: Path, values: dict[str, Any]) -> str:
    try:  # by its path, since one of ours may have its name
        template = jinja2.FileSystemLoader(path.parent, "utf-8-sig").load(
            _environment(path.parent), path.name, _environment().globals
        )
        _check_extension(path, values["base"])
        if f"{(symbol := values['kernel'].launch.symbol)}(" not in (source := template.render(values)):
            raise ValueError(f"it defines no kernel {symbol}. Start it with {{% extends base %}}")
        return source
    except Exception as error:  # a template is a program, and may fail in any way
        frames = [x for x in traceback.extract_tb(error.__traceback__) if Path(x.filename).parent == path.parent]
        place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else path.name
        reason = (
            f"there is no template named {error.name}" if isinstance(error, jinja2.TemplateNotFound) else str(error)
        )
        raise RuleError("template", f"{place}: {reason}{'.' * (not reason.endswith(('.', '?')))}") from None
