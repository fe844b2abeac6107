"""What a config brings of its own: templates, headers and functions."""

import dataclasses
import os
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutlass_codegen.runtime.core import manifest
from cutlass_codegen.runtime.epilogue import Epilogue

from .. import render
from ..errors import RuleError
from ..render import Design
from .fields import KernelConfig
from .functions import Function

HEADER_SUFFIXES = (".h", ".hpp", ".cuh", ".inl")
MAX_HEADER_BYTES = 16 << 20


def find_headers(folder: Path, include_dirs: Sequence[str]) -> dict[str, Path]:
    """By their paths in a bundle. As with -I, the first folder that has a file wins."""
    found, size = dict[str, Path](), 0
    for name in include_dirs:
        if not os.path.isdir(root := folder / name):
            raise RuleError("include_dirs", f"{root} is not a folder.")
        for file in sorted(x for x in root.rglob("*") if x.suffix in HEADER_SUFFIXES and x.is_file()):
            path = f"include/{file.relative_to(root).as_posix()}"
            if any((parent / "include/codegen").is_dir() for parent in file.parents if root in parent.parents):
                continue  # a bundle or an export
            if path.startswith("include/codegen/") or not manifest.HEADER.fullmatch(path):
                reason = "a header's path is letters, digits, '_', '.' and '-', and does not start with codegen/"
                raise RuleError("include_dirs", f"{file} cannot go into a bundle: {reason}.")
            if (size := size + file.stat().st_size) > MAX_HEADER_BYTES:
                raise RuleError(
                    "include_dirs",
                    f"the headers are copied into the bundle, and the limit is {MAX_HEADER_BYTES >> 20} MiB.",
                )
            found.setdefault(path, file)
    return found


@dataclass(frozen=True)
class Own:
    folder: Path
    headers: Mapping[str, bytes]
    functions: Mapping[str, Function]

    def apply(self, design: Design, config: KernelConfig, calls: Epilogue | None) -> Design:
        """`calls` is the kernel's program, if it uses the config's functions."""
        context: dict[str, Any] = design.context | {"params": types.SimpleNamespace(**config.params)}
        kernel, path = design.kernel, None
        if calls:
            used = {node.text for node in calls.nodes() if node.op == "own"}
            context["functions"] = {name: function for name, function in self.functions.items() if name in used}
            context |= context["written_as"](calls, lambda call: self.functions[call.text].partials(call))
        if config.params and not config.template:
            raise RuleError("params", "these are for a template, and there is none.")
        if config.template:
            if not os.path.isfile(path := self.folder / config.template):
                raise RuleError("template", f"{path} is not a file.")
            context["base"], kernel = kernel.template, dataclasses.replace(kernel, template=config.template)
        design = dataclasses.replace(
            design, kernel=kernel, context=context, headers=self.headers, own=path and path.absolute()
        )
        if config.template:
            render.render(design)  # so that its faults come with their place in the config
        return design
