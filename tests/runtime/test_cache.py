"""The compile cache, with the real NVRTC and a program that compiles at once."""

import dataclasses
import os
import pwd
import select
import signal
import subprocess
import sys
import textwrap
import warnings

import pytest

from runtime import CompileError
from runtime.compile import cache, eviction, toolchain
from runtime.core.manifest import sha256
from runtime.core.program import Binary, Program

from ..support.helpers import ROOT, run_python

SOURCE = b'#include <value.cuh>\nextern "C" __global__ void tiny(int* x) { *x = kValue; }'
PROGRAM = Program("tiny", "sm_90a", SOURCE, {"include/value.cuh": b"constexpr int kValue = 1;"})
PRELUDE = f"""
import os, sys, time, warnings
from pathlib import Path
from runtime.compile import cache, toolchain
from runtime.core.manifest import sha256
from runtime.core.program import Program
program, folder, real_compile = {PROGRAM!r}, Path(sys.argv[1]), toolchain.compile_program
"""


@pytest.fixture(scope="module")
def cubin():
    return toolchain.compile_program(PROGRAM).cubin


@pytest.fixture
def compiles(monkeypatch):
    """The programs that reach NVRTC."""
    seen, real = [], toolchain.compile_program
    monkeypatch.setattr(toolchain, "compile_program", lambda program: seen.append(program) or real(program))
    return seen


@pytest.fixture
def start(tmp_path):
    """Starts a child that shares the cache in tmp_path, and returns once it has printed a line."""
    children = []

    def start(source, count=1):
        command = [sys.executable, "-uc", PRELUDE + textwrap.dedent(source), str(tmp_path)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        children.extend(subprocess.Popen(command, cwd=ROOT, text=True, **pipes) for _ in range(count))
        for child in children[-count:]:
            assert select.select([child.stdout], [], [], 120)[0]
            assert child.stdout.readline() == "ready\n"
        return children[-count:]

    yield start
    for child in children:
        child.kill()
        child.communicate()


def test_a_second_request_is_served_from_the_cache(tmp_path, compiles):
    first = cache.compile_cached(PROGRAM, tmp_path)
    assert first.cubin.startswith(b"\x7fELF")
    assert first.registers > 0
    assert cache.compile_cached(PROGRAM, tmp_path) == first
    assert len(compiles) == 1


def test_eight_processes_of_two_threads_compile_once(start, cubin):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        def slow_compile(program):
            print("compiled")
            time.sleep(0.5)
            return real_compile(program)
        toolchain.compile_program = slow_compile
        toolchain.cache_key(program)
        print("ready")
        input()
        for binary in ThreadPoolExecutor(2).map(cache.compile_cached, [program] * 2, [folder] * 2):
            print(sha256(binary.cubin))
    """
    children = start(source, 8)
    for child in children:
        print(file=child.stdin, flush=True)
    lines = [line for child in children for line in child.communicate(timeout=120)[0].split()]
    assert sorted(lines) == sorted(["compiled", *[sha256(cubin)] * 16])


DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "a byte flipped": lambda data: data[:60] + bytes([data[60] ^ 1]) + data[61:],
    "emptied": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["cubin", "json"])
def test_a_damaged_entry_is_rebuilt_and_never_returned(tmp_path, compiles, cubin, suffix, damage):
    cache.compile_cached(PROGRAM, tmp_path)
    (file,) = tmp_path.glob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert cache.lookup(PROGRAM, tmp_path) is None
    assert [cache.compile_cached(PROGRAM, tmp_path).cubin for _ in range(2)] == [cubin, cubin]
    assert len(compiles) == 2


STUCK_WHILE_WRITING = """
    def stuck(*_):
        print("ready")
        input()
    Path.replace = stuck
    cache.compile_cached(program, folder)
"""


def test_a_builder_killed_midway_holds_nobody_up(start, tmp_path, cubin, monkeypatch):
    monkeypatch.setattr(cache, "LOCK_SECONDS", 30)
    (builder,) = start(STUCK_WHILE_WRITING)
    builder.kill()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert cache.compile_cached(PROGRAM, tmp_path).cubin == cubin
    assert cache.lookup(PROGRAM, tmp_path).cubin == cubin


def test_the_wait_for_a_stopped_builder_ends(start, tmp_path, cubin, monkeypatch):
    monkeypatch.setattr(cache, "LOCK_SECONDS", 0.2)
    (builder,) = start(STUCK_WHILE_WRITING)
    builder.send_signal(signal.SIGSTOP)
    with pytest.warns(RuntimeWarning, match="compiled in memory"):
        assert cache.compile_cached(PROGRAM, tmp_path).cubin == cubin


@pytest.mark.parametrize("room", [0, 1000], ids=["unwritable", "full"])
def test_a_cache_that_takes_no_more_serves_its_entries_and_warns_on_a_miss(tmp_path, cubin, room):
    """A limit on the size of files fails writes as a full disk does, and binds root too."""
    warm = dataclasses.replace(PROGRAM, flags=("-DWARM",))
    cache.compile_cached(warm, tmp_path)
    before = set(tmp_path.iterdir())
    source = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
        for wanted in ({warm!r}, program):
            with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
                print(sha256(cache.compile_cached(wanted, folder).cubin), [str(x.message) for x in caught])
    """
    hit, miss = run_python(PRELUDE + textwrap.dedent(source), tmp_path, timeout=120).splitlines()
    assert hit == f"{sha256(cubin)} []"
    assert miss.startswith(sha256(cubin))
    assert "compiled in memory" in miss
    assert {file.suffix for file in set(tmp_path.iterdir()) - before} <= {".lock"}


def test_a_cache_that_cannot_be_made_warns_and_compiles_in_memory(tmp_path, cubin):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="Set CUTLASS_CODEGEN_CACHE"):
        assert cache.compile_cached(PROGRAM, tmp_path / "file" / "cache").cubin == cubin


def test_a_user_with_no_home_is_warned_and_nothing_is_written(tmp_path, cubin, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "CUTLASS_CODEGEN_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(RuntimeWarning, match="no home"):
        assert cache.compile_cached(PROGRAM).cubin == cubin
    assert os.listdir() == []


@pytest.fixture
def three_fit(monkeypatch):
    """Five programs, in a cache that holds three."""
    monkeypatch.setenv("CUTLASS_CODEGEN_CACHE_MB", "1")
    monkeypatch.setattr(toolchain, "compile_program", lambda program: Binary(bytes(300_000), 0, 0, False))
    return [dataclasses.replace(PROGRAM, flags=(f"-DN={index}",)) for index in range(5)]


def test_the_least_recently_used_go_first(tmp_path, three_fit):
    (mine := tmp_path / "weights.cubin").write_bytes(bytes(2_000_000))
    for index in (0, 1, 2, 0, 3, 4):
        cache.compile_cached(three_fit[index], tmp_path)
        for file in tmp_path.iterdir():  # a minute passes
            os.utime(file, (0, file.stat().st_mtime - 60))
    assert [bool(cache.lookup(program, tmp_path)) for program in three_fit] == [True, False, False, True, True]
    assert len({file.stem for file in tmp_path.iterdir() if file != mine}) == 3
    assert mine.exists()


def test_an_entry_that_is_being_built_is_not_removed(start, tmp_path):
    (builder,) = start(STUCK_WHILE_WRITING)
    assert [eviction.remove(tmp_path, entry) for entry in eviction.entries(tmp_path)] == [False]
    builder.kill(), builder.wait()
    assert [eviction.remove(tmp_path, entry) for entry in eviction.entries(tmp_path)] == [True]
    assert [*tmp_path.iterdir()] == []


@pytest.mark.parametrize("limit", ["0", "2GB", "-1", "1.5"])
def test_a_limit_that_cannot_be_read_warns_and_removes_nothing(tmp_path, three_fit, monkeypatch, limit):
    monkeypatch.setenv("CUTLASS_CODEGEN_CACHE_MB", limit)
    for program in three_fit:
        with pytest.warns(RuntimeWarning, match="whole number of megabytes"):
            cache.compile_cached(program, tmp_path)
    assert all(cache.lookup(program, tmp_path) for program in three_fit)


def test_the_environment_chooses_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CUTLASS_CODEGEN_CACHE", "~/my kernels")
    assert cache.default_folder() == tmp_path / "my kernels"


@pytest.mark.parametrize(
    "change",
    [
        {"headers": {"include/value.cuh": b"constexpr int kValue = 2;"}},
        {"source": SOURCE.replace(b"= kValue", b"=-kValue")},
        {"flags": ("-lineinfo",)},
        {"arch": "sm_80"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_program_misses(tmp_path, change):
    before = cache.compile_cached(PROGRAM, tmp_path)
    assert cache.compile_cached(dataclasses.replace(PROGRAM, **change), tmp_path).cubin != before.cubin


@pytest.mark.parametrize(("name", "value"), [("nvrtc_version", lambda: "13.99"), ("OPTIONS", ("-std=c++20",))])
def test_a_changed_compiler_misses(tmp_path, monkeypatch, name, value):
    cache.compile_cached(PROGRAM, tmp_path)
    assert cache.lookup(PROGRAM, tmp_path)
    monkeypatch.setattr(toolchain, name, value)
    assert cache.lookup(PROGRAM, tmp_path) is None


def test_a_compile_error_names_its_line_and_is_not_cached(tmp_path):
    broken = dataclasses.replace(PROGRAM, source=SOURCE.replace(b"kValue", b"kMissing"))
    with pytest.raises(CompileError, match=r"kernel 'tiny' does not compile: tiny\.cu\(2\): error.*kMissing") as caught:
        cache.compile_cached(broken, tmp_path)
    assert "*x = kMissing" in caught.value.log
    assert cache.lookup(broken, tmp_path) is None
