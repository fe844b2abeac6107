"""The rules of `docs/architecture.md` that a reader cannot see in any one file."""

import ast
import re

import pytest

from runtime.ops import OPERATIONS

from .support.helpers import ROOT


def sources(*folders):
    found = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return sorted(path for path in found if "build" not in path.relative_to(ROOT).parts)


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


@pytest.mark.parametrize("path", sources("runtime/core"), ids=lambda path: path.name)
def test_the_core_imports_nothing_else_of_ours(path):
    ours = ("runtime", "codegen", "cutlass_codegen")
    assert [x.module for x in nodes(path, ast.ImportFrom) if x.level > 1 or (x.module or "").startswith(ours)] == []
    assert [x.name for node in nodes(path, ast.Import) for x in node.names if x.name.startswith(ours)] == []


def test_shared_code_never_asks_which_operation_it_has():
    shared = [path for path in sources("codegen", "runtime") if path.parent.parent.name != "ops"]
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in shared
        for node in nodes(path, ast.Compare | ast.MatchValue)
        if any(isinstance(x, ast.Constant) and x.value in OPERATIONS for x in ast.walk(node))
    ]
    assert found == []


def test_no_line_of_a_template_passes_120_columns():
    lines = ((path.name, line) for path in (ROOT / "templates").rglob("*.j2") for line in path.read_text().splitlines())
    assert [(name, line) for name, line in lines if len(line) > 120] == []


def test_rounding_up_is_spelled_by_name():
    assert [x.name for x in sources("codegen", "runtime") if re.search(r"-\(-[^\n]+ // ", x.read_text())] == []
