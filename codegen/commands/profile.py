"""`codegen profile`."""

import csv
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from cutlass_codegen.runtime.compile import bundle_writer
from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.library import load

from ..checks.device_array import DeviceArrays
from ..checks.inputs import Inputs
from ..emit import bundle_files
from ..errors import CheckError, UsageError
from ..ops import OPERATIONS
from ..render import Design
from .common import SHAPE_HELP, ConfigOption, print_table
from .selection import designs_named, runnable, serving

_LAUNCHES = 3  # of which the last is measured
_TIME, _BYTES, _BUSY = "gpu__time_duration.sum", "dram__bytes.sum", ".avg.pct_of_peak_sustained_elapsed"
# By the names that the cost model has for them.
_UNITS = {
    "the tensor cores": "sm__pipe_tensor_cycles_active",
    "shared memory": "l1tex__throughput",
    "L2": "lts__throughput",
    "memory": "dram__throughput",
}


def profile(
    name: Annotated[str, typer.Argument(metavar="NAME", help="One kernel.")],
    shape: Annotated[str, typer.Option(help=SHAPE_HELP)],
    config: ConfigOption = Path("tiles.yaml"),
    only_launch: Annotated[
        bool, typer.Option("--only-launch", help="Just run it, for a profiler of your own.")
    ] = False,
) -> None:
    """Run a kernel under Nsight Compute, and show its counters beside the cost model's figures."""
    designs = designs_named(config, name)
    kernels, sizes = serving([x.kernel for x in designs], shape)
    if not (only_launch or (ncu := shutil.which("ncu"))):
        raise UsageError(
            "this needs Nsight Compute's ncu on the PATH. `codegen explain` has the model's figures alone."
        )
    kernel, *others = runnable(kernels, device := driver.device(0))
    if others:
        raise UsageError(f"'{name}' is a family. Name one of its kernels, such as {kernel.name}.")
    design = next(x for x in designs if x.kernel is kernel)
    if only_launch:
        return _launch(design, sizes)
    command = [sys.executable, "-m", "cutlass_codegen", "profile", kernel.name, "--only-launch"]
    counters = _measure(str(ncu), kernel, [*command, f"--shape={shape}", f"--config={config}"])
    model = OPERATIONS[kernel.op].explain(design, sizes, device)["schedule"] or {}
    us, demands = counters[_TIME] / 1000, model.get("demands_us", {})
    rows = [("µs", f"{us:,.1f}", model.get("estimated_us", "-"))]
    rows.append(("GB/s of memory", f"{counters[_BYTES] / us / 1000:,.0f}", model.get("gb_per_s", "-")))
    for unit, metric in _UNITS.items():
        expected = f"{100 * demands[unit] / model['estimated_us']:.0f}" if unit in demands else "-"
        rows.append((f"% busy: {unit}", f"{counters[metric + _BUSY]:.0f}", expected))
    print_table(("", "measured", "model"), rows, f"{kernel.name}, {shape}, on {device.name}")


def _launch(design: Design, sizes: dict[str, int]) -> None:
    kernel = design.kernel
    with tempfile.TemporaryDirectory(prefix="codegen-") as folder, driver.on_device(0):
        bundle_writer.write(Path(folder), bundle_files([design]))
        function = load(folder)[kernel.name]
        inputs = Inputs(OPERATIONS[kernel.op].call(kernel.spec, sizes), DeviceArrays())
        for _ in range(_LAUNCHES):
            inputs.run(function)
        driver.wait(0, 0)


def _measure(ncu: str, kernel: Kernel, command: list[str]) -> dict[str, float]:
    """With cold caches, at the clocks that the GPU chooses. ncu writes numbers as the locale does."""
    metrics = [_TIME, _BYTES, *(metric + _BUSY for metric in _UNITS.values())]
    options = ["--csv", "--print-units=base", "--clock-control=none", f"--metrics={','.join(metrics)}"]
    options += [f"--kernel-name={kernel.launch.symbol}", f"--launch-skip={_LAUNCHES - 1}", "--launch-count=1"]
    with tempfile.TemporaryDirectory(prefix="codegen-") as folder:
        (log := Path(folder) / "log").touch()
        subprocess.run([ncu, *options, f"--log-file={log}", *command], env=os.environ | {"LC_ALL": "C"}, check=False)
        lines = log.read_text(errors="replace").splitlines()
    rows = csv.DictReader(line for line in lines if line.startswith('"'))
    try:
        found = {row["Metric Name"]: float(row["Metric Value"].replace(",", "")) for row in rows}
        return {metric: found[metric] for metric in metrics}
    except (KeyError, ValueError):
        raise CheckError("\n".join(["ncu did not give the counters. It said:", *lines])) from None
