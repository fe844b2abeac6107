"""Small things that many tests need."""

import subprocess
import sys
import textwrap
from pathlib import Path

import runtime
from codegen.emit import bundle_files
from codegen.ops import OPERATIONS
from runtime.compile import bundle_writer

ROOT = Path(__file__).parents[2]


def design(name="kernel", op="gemm", dtype="bf16", **keys):
    operation = OPERATIONS[op]
    return operation.design(operation.config.model_validate({"name": name, "op": op, "dtype": dtype, **keys}), name)


def library_of(folder, *designs, **options):
    bundle_writer.write(folder, bundle_files(designs))
    return runtime.load(folder, **options)


def run_python(source, *arguments, timeout=300, prefix=(), **options):
    """Runs in a child with a time limit, and returns what it printed."""
    command = [*prefix, sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **{"cwd": ROOT, **options})
    assert child.returncode == 0, child.stdout[-3000:] + child.stderr[-3000:]
    return child.stdout.strip()
