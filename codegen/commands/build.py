"""`codegen build`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from cutlass_codegen.runtime import CompileError
from cutlass_codegen.runtime.core import cubins
from cutlass_codegen.runtime.core.bundle import CUBINS, Bundle
from cutlass_codegen.runtime.core.files import write_atomically

from ..sass import disassemble, disassembler
from .common import BundleArgument, JobsOption, RayOption, compile_with_progress, print_table


def build(
    path: BundleArgument = Path("generated"),
    jobs: JobsOption = None,
    ray: RayOption = None,
    lineinfo: Annotated[bool, typer.Option("--lineinfo", help="Keep source lines, for profilers.")] = False,
    ptx: Annotated[bool, typer.Option("--ptx", help="Also write each kernel's PTX.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="Also write each kernel's machine code, as text.")] = False,
) -> None:
    """Compile a bundle, so that it loads with no compiler."""
    bundle = Bundle(path)
    if sass:
        disassembler()  # so that its absence shows before the compiles
    flags = ("-lineinfo",) * lineinfo
    programs = [dataclasses.replace(bundle.program(kernel), flags=flags) for kernel in bundle.kernels]
    binaries, errors = {}, []
    for program, binary, text, error, log in compile_with_progress(programs, jobs, ptx, ray):
        log_file = path / CUBINS / f"{program.name}.log"
        if binary is None:
            write_atomically(log_file, log.encode())
            errors.append(f"{error.splitlines()[0]}\n  The whole log is in {log_file}.")
            continue
        log_file.unlink(missing_ok=True)
        cubins.write(path / CUBINS, program.name, program.digest, binary)
        code = disassemble(path / CUBINS / f"{program.name}.cubin", lineinfo) if sass else None
        for suffix, listing in ((".ptx", text), (".sass", code)):
            if listing:
                write_atomically(log_file.with_suffix(suffix), listing.encode())
            else:  # it may be that of an older source
                log_file.with_suffix(suffix).unlink(missing_ok=True)
        binaries[program.name] = binary

    rows = [
        (x.name, x.launch.block, binary.registers, f"{x.launch.shared_bytes:,}", binary.spill_bytes, note)
        for x in bundle.kernels
        if (binary := binaries.get(x.name))
        for note in ["wgmma serialised" * binary.serialized]
    ]
    print_table(("kernel", "threads", "registers at launch", "shared bytes", "spilled bytes", ""), rows)
    if errors:
        raise CompileError("\n".join(sorted(errors)))
