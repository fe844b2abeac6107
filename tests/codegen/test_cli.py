"""The commands, as a user meets them: what they print, what they write and how they exit."""

import dataclasses
import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest

import runtime
from codegen import helpers
from codegen.build import compile_all
from codegen.commands import config
from codegen.render import render
from runtime.compile import bundle_writer, toolchain
from runtime.compile.toolchain import compile_program
from runtime.core import driver
from runtime.core.bundle import Bundle
from runtime.core.program import Program

from ..support.helpers import ROOT, run_python
from .configs import kernel


def tree(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def emitted(command, here):
    assert command("init").status == command("emit").status == 0
    return here / "generated"


@pytest.fixture
def tiny(here):
    """A bundle of two kernels that compile at once."""
    helper = helpers.helper("repack", "sm_90a")
    kernels = [dataclasses.replace(helper.kernel, name=name) for name in ("one", "two")]
    source = 'extern "C" __global__ void {}(int* x) {{ *x = 1; }}'
    programs = [dataclasses.replace(render(helper), source=source.format(x.name).encode()) for x in kernels]
    bundle_writer.write(here / "generated", bundle_writer.contents(list(zip(kernels, programs, strict=True)), {}))
    return here / "generated"


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse(*_):
        raise runtime.DeviceError("no NVIDIA driver was found.")

    monkeypatch.setattr(driver, "start", refuse)
    monkeypatch.setattr(driver, "device", refuse)


def built(folder):
    opened = Bundle(folder)
    return {x.name: binary.cubin for x in opened.kernels if (binary := opened.built(x))}


def test_the_starter_config_emits_a_bundle_that_loads(emitted):
    assert list(runtime.load(emitted)) == ["linear_gelu"]


def test_init_never_overwrites(command, here):
    (here / "tiles.yaml").write_text("mine")
    assert command("init") == (2, "", "tiles.yaml exists already, and was left as it is.\n")
    assert (here / "tiles.yaml").read_text() == "mine"


def test_init_makes_folders_and_prints_a_command_that_can_be_pasted(command, here):
    assert command("init", "my kernels/a.yaml").out.endswith("codegen emit --config 'my kernels/a.yaml'\n")
    assert command("init", "my kernels").status == 0
    assert sorted(tree(here)) == ["my kernels/a.yaml", "my kernels/tiles.yaml"]


def test_the_same_config_gives_the_same_bytes_in_any_process_and_folder(command, here):
    assert command("emit", "--config", ROOT / "tiles.yaml").status == 0
    shutil.copy(ROOT / "tiles.yaml", here / "renamed.yaml")
    environment = os.environ | {"PYTHONHASHSEED": "7", "LC_ALL": "C"}
    arguments = ("emit", "--config", here / "renamed.yaml", "--out", here / "other")
    run_python("from codegen.cli import main; main()", *arguments, env=environment)
    assert tree(here / "other") == tree(here / "generated") != {}


def test_check_passes_on_a_fresh_clone_which_has_no_headers(command, emitted):
    shutil.rmtree(emitted / "include")
    assert command("emit", "--check") == (0, "generated is up to date.\n", "")


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda out: (out.parent / "tiles.yaml").write_text(kernel(name="linear_gelu")), "linear_gelu.cu"),
        (lambda out: (out.parent / "tiles.yaml").write_text(kernel(name="renamed")), "linear_gelu.cu"),
        (lambda out: (out / "linear_gelu.cu").write_text("// edited"), "linear_gelu.cu"),
        (lambda out: (out / "include/codegen/repack.cuh").write_text("// edited"), "repack.cuh"),
        (shutil.rmtree, "manifest.json"),
    ],
    ids=["changed", "renamed", "source edited", "header edited", "never emitted"],
)
def test_check_fails_on_a_stale_bundle_and_writes_nothing(command, here, emitted, spoil, named):
    spoil(emitted)
    before = tree(here)
    status, _, message = command("emit", "--check")
    assert status == 1
    assert named in message
    assert "Run `codegen emit --config tiles.yaml --out generated`" in message
    assert tree(here) == before


def test_emit_says_where_it_kept_an_edit(command, emitted):
    (emitted / "linear_gelu.cu").write_text("// edited")
    assert "kept as generated/linear_gelu.cu.edited" in command("emit").err
    assert (emitted / "linear_gelu.cu.edited").read_text() == "// edited"


def test_a_refused_config_leaves_the_bundle_as_it_was(command, here, emitted):
    before = tree(emitted)
    (here / "tiles.yaml").write_text(kernel() + "  - {name: big, op: gemm, dtype: bf16, cluster: 4x4}")
    assert command("emit").status == 2
    assert tree(emitted) == before


@pytest.mark.parametrize("jobs", [1, 2])
def test_build_compiles_every_kernel_and_tabulates_it(command, tiny, jobs):
    status, table, _ = command("build", "--jobs", jobs)
    assert status == 0
    assert re.findall(r"^(\w+) +256 +[1-9]\d* +0 +0$", table, re.MULTILINE) == ["one", "two"]
    assert {name: cubin[1:4] for name, cubin in built(tiny).items()} == {"one": b"ELF", "two": b"ELF"}


def test_ptx_is_written_when_asked_for_and_never_left_stale(command, tiny):
    assert command("build", "-j1", "--ptx").status == 0
    assert ".entry one(" in (tiny / "cubin/one.ptx").read_text()
    assert command("build", "-j1").status == 0
    assert list(tiny.rglob("*.ptx")) == []


def test_machine_code_is_written_when_asked_for_and_never_left_stale(command, tiny):
    assert command("build", "-j1", "--sass", "--lineinfo").status == 0
    assert re.search(r'one\.cu", line 1.*STG', (tiny / "cubin/one.sass").read_text(), re.DOTALL)
    assert command("build", "-j1").status == 0
    assert list(tiny.rglob("*.sass")) == []


def test_machine_code_without_a_disassembler_says_what_to_install_before_it_compiles(command, tiny, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    status, _, message = command("build", "--sass")
    assert (status, built(tiny)) == (2, {})
    assert "pip install nvidia-cuda-nvdisasm" in message


def test_cache_counts_the_kernels_and_clears_nothing_else(command, tiny, tmp_path):
    assert "holds 0 kernels" in command("cache").out
    command("build", "-j1")
    (tmp_path / "cache" / "notes.json").write_text("mine")
    assert re.search(r"holds 2 kernels in \S+ MB\. Its limit is 1,000 MB", command("cache").out)
    assert re.match(r"Removed 2 kernels.*\n.* holds 0 kernels", command("cache", tmp_path / "cache", "--clear").out)
    assert [file.name for file in (tmp_path / "cache").iterdir()] == ["notes.json"]
    assert command("cache", "mistyped", "--clear").status == 2


def test_lineinfo_reaches_the_cubin(command, tiny):
    command("build", "-j1")
    assert b".debug_line" not in built(tiny)["one"]
    command("build", "-j1", "--lineinfo")
    assert b".debug_line" in built(tiny)["one"]


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_compile_error_fails_the_build_and_costs_only_its_kernel(command, tiny, jobs):
    good = (tiny / "one.cu").read_text()
    (tiny / "one.cu").write_text("\n" + good.replace("= 1", "= oops"))
    status, _, message = command("build", "--jobs", jobs)
    assert status == 1
    assert re.fullmatch(
        r"kernel 'one', from the template \S+, does not compile: one.cu\(2\).*oops.*\n.* in generated/cubin/one.log.\n",
        message,
    )
    assert "*x = oops" in (tiny / "cubin/one.log").read_text()
    assert list(built(tiny)) == ["two"]
    (tiny / "one.cu").write_text(good)
    assert command("build", "-j1").status == 0
    assert not (tiny / "cubin/one.log").exists()


def test_build_without_the_headers_says_to_run_emit(command, emitted):
    shutil.rmtree(emitted / "include")
    status, _, message = command("build")
    assert status == 2
    assert "Run `codegen emit`" in message


def test_doctor_passes_with_no_gpu_and_says_that_it_is_missing(command, no_gpu):
    status, table, _ = command("doctor")
    assert status == 0
    assert re.search(r"^NVRTC +ok +13\.", table, re.MULTILINE)
    assert re.search(r"^GPU +missing +no NVIDIA driver", table, re.MULTILINE)


def test_doctor_describes_a_gpu(command, fake_gpu):
    assert re.search(r"GPU +ok +Fake, sm_90a, 132 SMs, CUDA 13\.0", command("doctor").out)


def test_doctor_fails_without_a_header_wheel(command, no_gpu, monkeypatch):
    monkeypatch.setitem(toolchain.HEADER_PACKAGES, "nvidia-cutlass", ("not_installed", "include", "cute/tensor.hpp"))
    status, _, message = command("doctor")
    assert (status, message) == (1, "Kernels cannot be compiled without: nvidia-cutlass.\n")


def test_doctor_notices_a_cache_that_cannot_be_made(command, here, no_gpu, monkeypatch):
    (here / "file").touch()
    monkeypatch.setenv("CUTLASS_CODEGEN_CACHE", str(here / "file" / "cache"))
    assert re.search(r"cache +missing .* cannot be written", command("doctor").out)


MISTAKES = {
    "emitt": "No such command",
    "emit --colour": "No such option",
    "emit --config absent.yaml": "`codegen init` writes a starter",
    "emit --config generated": "Is a directory",
    "emit --config generated/manifest.json": "generated/manifest.json:2: format: unknown key",
    "emit --out tiles.yaml": "cannot write a bundle to tiles.yaml",
    "init tiles.yaml/inner.yaml": "tiles.yaml: ",
    "build absent": "Run `codegen emit --out absent`",
    "build tiles.yaml": "is not a bundle: that is the folder",
    "build --jobs 0": "--jobs",
    "verify absent": "is not a bundle",
    "verify --kernel linear_glu": "Did you mean 'linear_gelu'?",
    "verify --shape 64x64": "expected positive sizes",
    "verify": "no NVIDIA driver",
    "bench --suite dens": "Did you mean 'dense'?",
    "bench --suite layers --match resnet --match alexnet": "--match 'alexnet': no row",
    "bench --shape 0x1x1": "expected positive sizes",
    "bench --shape 8x8x8 --dtype int3": "--dtype: ",
    "bench --shape 8x8x8 --layout row": "--layout ",
    "bench --shape 8x8x8 --epilogue gleu(acc)": "Did you mean 'gelu'?",
    "bench --json absent/results.json": "a folder that exists",
    "bench --plot ratios.bmp": "must end in .png",
    "bench": "no NVIDIA driver",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_exits_with_2_and_its_cause(command, emitted, no_gpu, line):
    status, out, message = command(*line.split())
    assert (status, out) == (2, "")
    assert MISTAKES[line] in message


def test_it_says_its_version(command):
    assert command("--version")[:2] == (0, metadata.version("cutlass-codegen") + "\n")


def test_a_bundle_of_an_unknown_version_is_refused_and_left_alone(command, emitted):
    file = emitted / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
    before = tree(emitted)
    for name in ("emit", "build", "verify"):
        status, _, message = command(name)
        assert status == 2
        assert "format version 99" in message
    assert tree(emitted) == before


def test_a_system_error_that_names_no_file_is_printed_plainly(command, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(config.loader, "schema", full)
    assert command("schema") == (2, "", "[Errno 28] No space left on device\n")


def test_a_batch_shares_precompiled_headers_and_gives_the_same_cubins(tmp_path):
    def program(index, value):
        source = f'#include <value.cuh>\nextern "C" __global__ void it(int* x) {{ *x = kValue + {index}; }}'
        return Program(
            f"it{index}", "sm_90a", source.encode(), {"include/value.cuh": b"constexpr int kValue = %d;" % value}
        )

    programs = [program(index, value) for value in (10, 20) for index in range(3)] + [program(0, 30)]
    outcomes = list(compile_all(programs, jobs=1, cache_dir=tmp_path))
    assert [bool(x.program.precompiled) for x in outcomes] == [True] * 6 + [False]
    assert [x.binary.cubin for x in outcomes] == [compile_program(x).cubin for x in programs]
    assert not outcomes[0].program.precompiled.exists()


def with_crlf(folder):
    for file in folder.rglob("*"):
        if file.is_file() and file.suffix != ".cubin":
            file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))


def test_a_bundle_that_is_checked_out_with_crlf_is_the_same_bundle(command, here, emitted, fake_gpu):
    assert command("build", "--jobs", "1").status == 0
    before = Bundle(emitted)
    built = [(before.built(kernel), before.program(kernel)) for kernel in before.kernels]
    with_crlf(here)
    after = Bundle(emitted)
    assert [(after.built(kernel), after.program(kernel)) for kernel in after.kernels] == built
    assert all(binary for binary, _ in built)
    assert command("emit", "--check").status == command("emit").status == 0
    assert not [*emitted.rglob("*.edited*")]


def test_the_advice_for_a_manifest_with_conflict_markers_recovers(command, emitted):
    for file in (emitted / "manifest.json", source := next(emitted.glob("linear*.cu"))):
        file.write_text(f"<<<<<<< ours\n{file.read_text()}=======\n>>>>>>> theirs\n")
    for name in ("emit", "build"):
        assert "conflict markers. It is generated, so delete it and run `codegen emit`" in command(name).err
    (emitted / "manifest.json").unlink()
    assert command("emit").status == command("emit", "--check").status == 0
    assert [file.name for file in emitted.rglob("*.edited*")] == [f"{source.name}.edited"]


def test_a_generated_source_that_the_manifest_has_lost_is_not_in_the_way(command, here, emitted):
    shutil.copy(next(emitted.glob("linear*.cu")), emitted / "again.cu")
    (here / "tiles.yaml").write_text(kernel(name="again"))
    assert command("emit").status == 0
    assert (emitted / "again.cu.edited").is_file()


def has_ended(process):
    state = Path(f"/proc/{process}/stat")
    return not state.exists() or state.read_text().rpartition(")")[2].split()[0] == "Z"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL])
def test_a_build_that_is_stopped_leaves_no_worker_and_no_temporary_files(command, here, tmp_path, number):
    """Nothing can remove the files of a command that is killed outright."""
    (here / "tiles.yaml").write_text(kernel("sweep: {splits: [1, 2, 3, 4, 5, 6]}"))
    assert command("emit").status == 0
    (temporary := tmp_path / "temporary").mkdir()
    start = "import signal; signal.signal(2, signal.default_int_handler); signal.signal(1, signal.SIG_DFL)"
    build = subprocess.Popen(
        [sys.executable, "-c", f"{start}; from codegen import cli; cli.main()", "build", "--jobs", "2"],
        env=os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    while len(workers := [x.name for x in temporary.glob("codegen-*/*/*")]) < 2:  # each has a folder of its number
        assert build.poll() is None
        time.sleep(0.05)
    build.send_signal(number)
    assert build.wait(20) != 0
    deadline = time.monotonic() + 30
    while not all(map(has_ended, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert number == signal.SIGKILL or not [*temporary.iterdir()]
