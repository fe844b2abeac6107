"""Runs only the GPU tests that a change can affect, and builds their cubins where there is no GPU.

    pytest -m gpu --gpu-record=FILE                  skips the tests that FILE vouches for, and records those that pass
    python -m tests.support.changes FILE             compiles the kernels that the others will need, into the cache

For each test, the file holds the kernels that it launched, and a digest of their sources and of our own code that it
depends on. Changing one operation's package, or one kernel's headers, leaves the other operations' digests alone.
"""

import functools
import json
import re
import sys
from pathlib import Path

import pytest

from codegen.build import compile_all
from codegen.designing import DERIVED_KEYS
from codegen.errors import RuleError
from codegen.helpers import HELPERS, helper
from codegen.ops import OPERATIONS
from codegen.render import render
from runtime.compile import toolchain
from runtime.core.manifest import sha256
from runtime.planning import dispatch

from . import matrix
from .helpers import ROOT

COMMANDS = ("codegen/bench/", "codegen/commands/", "codegen/tune/", "codegen/export/")  # which few tests reach
EVERYTHING = ("codegen", "runtime", "templates", "examples", "tools", "docs", "tests/stored", "README.md", "tiles.yaml")


def recipe_of(kernel):
    """All that it takes to design the kernel again."""
    keys = {
        key: value
        for key, value in kernel.spec.items()
        if key not in ("shapes", "tuned", "derivative", *DERIVED_KEYS) and value is not None
    }
    return json.dumps({"name": kernel.name, "op": kernel.op, "arch": kernel.arch, **keys, "family": kernel.family})


@functools.cache
def program_of(recipe):
    """As today's code would render it, or None if that refuses it."""
    keys = json.loads(recipe)
    if keys["op"] in HELPERS:
        return render(helper(keys["op"], keys["arch"]))
    try:
        operation, family, name = OPERATIONS[keys["op"]], keys.pop("family"), keys.pop("name")
        if keys["op"].startswith("conv") or keys["op"].endswith(
            ("_grad", "_backward")
        ):  # a spec also has the layouts that are not a choice
            keys.pop("layout", None)
        elif keys["op"] in ("grouped_gemm", "moe_gemm"):
            del keys["layout"]["a"]
        if keys["op"] == "attention_backward":
            del keys["warps"]
        config = operation.config.model_validate({"name": "it", **keys}).model_copy(update={"name": name})
        return render(operation.design(config, family))
    except (KeyError, ValueError, RuleError):
        return None


@functools.cache
def kernel_digest(recipe):
    program = program_of(recipe)
    return program and toolchain.reachable(program).digest


@functools.cache
def files_digest(*names, pattern="*"):
    paths = sorted(x for name in names for x in ([ROOT / name] if (ROOT / name).is_file() else _files(name, pattern)))
    return sha256(b"".join(str(x.relative_to(ROOT)).encode() + x.read_bytes() for x in paths))


@functools.cache
def code_digest(ops):
    """Of our Python, less the commands and the packages of those operations that `ops` neither are nor import."""
    reached, unread = set(), [*ops]
    while unread:
        reached.add(op := unread.pop())
        texts = [x.read_text() for side in ("codegen", "runtime") for x in _files(f"{side}/ops/{op}", "*.py")]
        unread += {*re.findall(r"^from \.\.(?: import )?(\w+)", "\n".join(texts), re.M)} - reached
    others = tuple(f"{side}/ops/{op}/" for side in ("codegen", "runtime") for op in OPERATIONS.keys() - reached)
    names = (str(x.relative_to(ROOT)) for side in ("codegen", "runtime") for x in _files(side, "*.py"))
    return files_digest(*sorted(name for name in names if not name.startswith((*others, *COMMANDS))))


def digest(test, recipes, sees_everything):
    """`sees_everything` is for a test that runs a command or a process, whose kernels and code we cannot follow."""
    parts = [files_digest(test.partition("::")[0], "tests/conftest.py", "tests/support", pattern="*.py")]
    parts += map(kernel_digest, sorted(recipes))
    ops = {json.loads(recipe)["op"] for recipe in recipes} & OPERATIONS.keys()
    parts.append(files_digest(*EVERYTHING) if sees_everything else code_digest(frozenset(ops or OPERATIONS)))
    return sha256(repr(parts).encode())[:16]


def is_current(test, entry):
    return entry["digest"] == digest(test, entry["kernels"], entry["sees_everything"])


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def _files(folder, pattern):
    litter = ("__pycache__", "build", ".egg-info")
    found = (x for x in (ROOT / folder).rglob(pattern) if x.is_file())
    return [x for x in found if not any(part.endswith(litter) for part in x.relative_to(ROOT).parts[:-1])]


class Recorder:
    """Under xdist, each worker watches its own tests, and the controller writes the file."""

    def __init__(self, path):
        self._path, self._entries = path, read(path)
        self._kernels, self._started_process = set(), False
        sys.addaudithook(self._audit)

    def _audit(self, event, _):
        if event in ("subprocess.Popen", "os.fork", "os.posix_spawn"):
            self._started_process = True

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        current = {x for x in items if x.nodeid in self._entries and is_current(x.nodeid, self._entries[x.nodeid])}
        config.hook.pytest_deselected(items=[*current])
        items[:] = [x for x in items if x not in current]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        def launch(steps, slots, stream, real=dispatch.launch):
            self._kernels.update(step[0].kernel for step in steps)
            real(steps, slots, stream)

        self._kernels, self._started_process = set(), False
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dispatch, "launch", launch)
            result = yield
        if item.get_closest_marker("gpu"):
            recipes = sorted(map(recipe_of, self._kernels))
            everything = self._started_process or item.nodeid.startswith("tests/codegen/")
            entry = {"kernels": recipes, "sees_everything": everything}
            item.user_properties.append(("gpu_record", entry | {"digest": digest(item.nodeid, recipes, everything)}))
        return result

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._entries.get(report.nodeid, {})["digest"] = None  # its kernels are still worth building
        elif report.when == "call" and (entry := dict(report.user_properties).get("gpu_record")):
            self._entries[report.nodeid] = entry

    def pytest_sessionfinish(self, session):
        if not hasattr(session.config, "workerinput"):
            self._path.write_text(json.dumps(self._entries, indent=0, sort_keys=True))


def pytest_addoption(parser):
    parser.addoption("--gpu-record", type=Path, help="skip the GPU tests that passed and that no change affects")


def pytest_configure(config):
    if path := config.getoption("--gpu-record"):
        config.pluginmanager.register(Recorder(path.absolute()))


def main(path):
    """Without a record, only the matrix's kernels are known."""
    stale = [entry for test, entry in read(path).items() if not is_current(test, entry)]
    programs = [program_of(recipe) for recipe in {recipe for entry in stale for recipe in entry["kernels"]}]
    if not path.exists():
        portable = (matrix.portable_design(index, "sm_90") for index in range(len(matrix.specs()[1])))
        programs = [render(design) for design in (*matrix.designs(), *portable)]
    errors = [outcome.error for outcome in compile_all([*filter(None, programs)]) if outcome.error]
    print(f"{len(stale)} recorded tests are affected, and {len(programs)} kernels are built.", *errors, sep="\n")
    return bool(errors)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
