"""Writing a bundle over another, and loading one that is built, edited or incomplete."""

import errno
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import runtime
from runtime.compile import bundle_writer
from runtime.core import cubins
from runtime.core.bundle import Bundle
from runtime.core.manifest import Entry, Kernel
from runtime.core.program import Binary, Program

from ..support.helpers import design, library_of, run_python

USERS = {"notes.txt": b"mine", "mine.cu": b"mine", "include/mine.h": b"mine", "cubin/mine.cubin": b"mine"}


def bundle(header=b"// header", built=False, **sources):
    """The files of a bundle of made-up kernels."""
    headers, entry = {"include/codegen/all.cuh": header}, Entry("symbol", 32, 1, 0, ())
    kernels = [
        (Kernel(name, name, "repack", "sm_90a", {}, entry, "repack.cu.j2"), Program(name, "sm_90a", source, headers))
        for name, source in sources.items()
    ]
    binaries = {name: Binary(b"built " + source, 0, 0, False) for name, source in sources.items() if built}
    return bundle_writer.contents(kernels, binaries)


def put(folder, files):
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)


def tree(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def as_read(folder):
    opened = Bundle(folder)
    return {x.name: (opened.program(x).source, *opened.program(x).headers.values()) for x in opened.kernels}


OLD = bundle(b"old header", built=True, changed=b"old", dropped=b"dropped")
NEW = bundle(b"new header", changed=b"new", added=b"added")
OLD_AS_READ = {"changed": (b"old", b"old header"), "dropped": (b"dropped", b"old header")}
NEW_AS_READ = {"changed": (b"new", b"new header"), "added": (b"added", b"new header")}


def without_cubins(files):
    return {path: data for path, data in files.items() if not path.startswith("cubin/changed.")}


def test_only_what_an_earlier_emit_wrote_is_removed(tmp_path):
    put(tmp_path, USERS | OLD | {"cubin/dropped.ptx": b"", "cubin/dropped.log": b""})
    assert bundle_writer.write(tmp_path, NEW) == []
    assert without_cubins(tree(tmp_path)) == USERS | NEW


@pytest.mark.parametrize("path", ["added.cu", "include/codegen/all.cuh", "manifest.json"])
def test_a_users_file_in_the_way_stops_the_write(tmp_path, path):
    put(tmp_path, {path: b"{}"})
    with pytest.raises(runtime.BundleError, match=f"{path}.*choose another folder"):
        bundle_writer.write(tmp_path, NEW)
    assert tree(tmp_path) == {path: b"{}"}


@pytest.mark.parametrize("path", ["changed.cu", "dropped.cu"])
def test_every_edit_to_a_generated_file_is_kept(tmp_path, path):
    kept = []
    for edit in (b"first", b"second"):
        bundle_writer.write(tmp_path, OLD)
        put(tmp_path, {path: edit})
        kept += bundle_writer.write(tmp_path, NEW)
    assert [file.read_bytes() for file in kept] == [b"first", b"second"]
    assert as_read(tmp_path) == NEW_AS_READ


def test_an_unchanged_file_is_not_rewritten(tmp_path):
    bundle_writer.write(tmp_path, NEW)
    before = {file: file.stat().st_ino for file in tmp_path.rglob("*")}
    bundle_writer.write(tmp_path, NEW)
    assert {file: file.stat().st_ino for file in tmp_path.rglob("*")} == before


KILLED_AT_EVERY_STEP = """
    import ast, itertools, os, shutil, signal, sys
    from pathlib import Path
    from runtime.compile import bundle_writer

    root, files = Path(sys.argv[1]), ast.literal_eval(sys.argv[2])
    for last in itertools.count():
        folder = shutil.copytree(root / "old", root / str(last))
        if os.fork() == 0:
            steps = itertools.count()
            def die(event, arguments):
                changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
                if (changes or (event == "open" and arguments[2] & os.O_WRONLY)) and next(steps) == last:
                    os.kill(os.getpid(), signal.SIGKILL)
            sys.addaudithook(die)
            bundle_writer.write(folder, files)
            os._exit(0)
        if not os.WIFSIGNALED(os.wait()[1]):
            print(last + 1)
            break
"""


def killed_at_every_step(root, old, new):
    """A folder for each change that a writer makes, as it is if the writer is killed just before that one."""
    put(root / "old", old)
    steps = int(run_python(KILLED_AT_EVERY_STEP, root, repr(new), timeout=120))
    assert steps > 2 * len(new)
    return [root / str(step) for step in range(steps)]


def test_a_killed_writer_leaves_the_old_bundle_or_the_new_and_the_next_one_tidies_up(tmp_path):
    seen = []
    for folder in killed_at_every_step(tmp_path, USERS | OLD, NEW):
        seen.append(as_read(folder))
        assert bundle_writer.stale(folder, OLD if seen[-1] == NEW_AS_READ else NEW)
        assert bundle_writer.write(folder, bundle(third=b"third")) == []
        assert tree(folder) == USERS | bundle(third=b"third")
    assert [state for state, _ in itertools.groupby(seen)] == [OLD_AS_READ, NEW_AS_READ]


def test_a_killed_writer_leaves_an_unchanged_kernel_its_cubin(tmp_path):
    for folder in killed_at_every_step(tmp_path, bundle(built=True, same=b"same"), bundle(same=b"same", added=b"x")):
        opened = Bundle(folder)
        assert opened.built(opened.kernels[0]).cubin == b"built same"


def test_a_full_disk_leaves_the_old_bundle_and_no_litter(tmp_path, monkeypatch):
    put(tmp_path, OLD)
    real = Path.write_bytes

    def write_bytes(path, data):
        if data == b"added":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(runtime.BundleError, match=r"No space left on device\.$"):
        bundle_writer.write(tmp_path, NEW)
    assert tree(tmp_path) == OLD


def test_writers_at_once_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(bundle_writer.write, [tmp_path] * 20, [OLD, NEW] * 10)) == [[]] * 20
    assert as_read(tmp_path) in (OLD_AS_READ, NEW_AS_READ)


def test_a_bundle_emitted_again_while_open_is_not_mixed_with_the_old_manifest(tmp_path, fake_gpu):
    put(tmp_path, OLD)
    kernels = runtime.load(tmp_path)
    bundle_writer.write(tmp_path, NEW)
    with pytest.raises(runtime.BundleError, match="Load it again"):
        kernels.preload()
    assert fake_gpu.loaded == []


@pytest.mark.parametrize(
    ("edit", "loaded"),
    [
        ({}, [b"built old", b"built dropped"]),
        ({"changed.cu": b"odd"}, [b"cubin of odd", b"built dropped"]),
        ({"include/codegen/all.cuh": b"odd header"}, [b"cubin of old", b"cubin of dropped"]),
        ({"cubin/changed.cubin": b"built"}, [b"cubin of old", b"built dropped"]),
    ],
    ids=["untouched", "source", "header", "cubin"],
)
def test_a_cubin_is_used_only_while_it_is_whole_and_matches_its_source(tmp_path, fake_gpu, edit, loaded):
    put(tmp_path, OLD | edit)
    runtime.load(tmp_path).preload()
    assert fake_gpu.loaded == loaded


def test_an_edited_source_is_refused_where_compiling_is_forbidden(tmp_path, fake_gpu):
    put(tmp_path, OLD | {"changed.cu": b"odd"})
    with pytest.raises(runtime.BundleError, match=r"'changed' has no cubin.*codegen build"):
        runtime.load(tmp_path, compile=False).preload()
    assert fake_gpu.loaded == fake_gpu.compiled == []


def test_missing_headers_say_to_run_emit(tmp_path, fake_gpu):
    put(tmp_path, NEW)
    shutil.rmtree(tmp_path / "include")
    with pytest.raises(runtime.BundleError, match=r"lacks include/codegen/all\.cuh\. Run `codegen emit`"):
        runtime.load(tmp_path).preload()


def test_a_folder_with_no_manifest_says_to_run_emit(tmp_path):
    with pytest.raises(runtime.BundleError, match="Run `codegen emit"):
        runtime.load(tmp_path)


def test_a_built_bundle_launches_with_no_nvrtc_no_headers_and_no_writes(tmp_path):
    library_of(tmp_path, design("linear"))
    opened = Bundle(tmp_path)
    for kernel in opened.kernels:
        cubins.write(tmp_path / "cubin", kernel.name, opened.program(kernel).digest, Binary(b"built", 0, 0, False))
    shutil.rmtree(tmp_path / "include")
    source = """
        import json, os, sys
        import pytest
        sys.dont_write_bytecode = True
        sys.modules.update(dict.fromkeys(["cuda.bindings.nvrtc", "cutlass_library", "nvidia"]))
        writes = []
        def watch(event, arguments):
            if event in ("os.mkdir", "os.rename") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                writes.append(str(arguments[0]))
        sys.addaudithook(watch)

        import runtime
        from tests.support.fake_gpu import Array, FakeGpu
        gpu = FakeGpu(pytest.MonkeyPatch())
        runtime.load(sys.argv[1])["linear"](Array(16, 65), Array(32, 65).T)
        on_disk = [path for path in writes if path != os.devnull]
        print(json.dumps([sorted({launch["kernel"] for launch in gpu.launches}), gpu.compiled, on_disk]))
    """
    assert json.loads(run_python(source, tmp_path, timeout=120)) == [["linear", "repack_sm_90a"], [], []]


def test_a_cubin_records_its_cuda_and_an_older_driver_never_gets_it(fake_gpu, monkeypatch, tmp_path):
    library_of(tmp_path / "emitted", design()).save(tmp_path / "built")
    assert json.loads((tmp_path / "built/cubin/kernel.json").read_text())["cuda"] == 13
    monkeypatch.setattr(runtime.core.driver, "start", lambda: 12080)
    with pytest.raises(runtime.BundleError, match=r"built with CUDA 13, and the driver supports CUDA 12.*cu12"):
        runtime.load(tmp_path / "built", compile=False).preload()
    fake_gpu.compiled.clear()
    runtime.load(tmp_path / "built").preload()
    assert "kernel" in fake_gpu.compiled
