"""Builds a harness around one of the schedulers, for the CPU."""

import ctypes
import shutil
import subprocess

import pytest

from codegen.render import TEMPLATES

from .helpers import ROOT

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def build(folder, harness, header, edit=("", "")):
    """With one `edit` to the header, which lets a test show that it notices a fault."""
    shutil.copytree(TEMPLATES / "include/codegen", folder / "codegen")
    text = (folder / "codegen" / header).read_text()
    assert edit[0] in text
    (folder / "codegen" / header).write_text(text.replace(*edit, 1))
    source = ROOT / "tests/templates" / harness
    subprocess.run(["g++", "-O2", "-shared", "-fPIC", f"-I{folder}", source, "-o", folder / "it.so"], check=True)
    return ctypes.CDLL(str(folder / "it.so"))
