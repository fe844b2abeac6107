"""A cubin's machine code as text, from NVIDIA's nvdisasm."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

from .errors import UsageError


def disassembler() -> str:
    """The wheel's, or else a toolkit's."""
    spec = importlib.util.find_spec("nvidia")
    wheels = [os.path.join(root, "cu13", "bin") for root in (spec and spec.submodule_search_locations) or ()]
    if found := shutil.which("nvdisasm", path=os.pathsep.join([*wheels, *os.get_exec_path()])):
        return found
    raise UsageError("showing machine code needs nvdisasm. Install it with: pip install nvidia-cuda-nvdisasm")


def disassemble(cubin: Path, source_lines: bool = False) -> str:
    flags = "--print-code", "--no-dataflow", *["--print-line-info"] * source_lines
    command = [disassembler(), *flags, str(cubin.absolute())]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise UsageError(f"{command[0]} cannot read {cubin}. It may be older than NVRTC. {done.stderr.strip()}")
    return done.stdout
