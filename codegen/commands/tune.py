"""`codegen tune`."""

import functools
import math
import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.core.errors import suggestion

from .. import cluster
from ..checks.calls import shape_text
from ..config import loader
from ..config.fields import show
from ..config.tuned import Entry
from ..errors import CheckError, UsageError
from ..progress import track
from ..tune.search import Search
from ..tune.subjects import subjects
from ..tune.workers import LocalWorker, RayWorker, Worker
from . import common, selection
from .common import ConfigOption, JobsOption, KernelsOption, RayOption, ShapesOption

MAX_CHECKERS = 8  # each holds a CUDA context


def tune(
    config: ConfigOption = Path("tiles.yaml"),
    names: KernelsOption = None,
    shapes: ShapesOption = None,
    candidates: Annotated[int, typer.Option(min=1, help="How many the cost model keeps for each shape.")] = 8,
    budget: Annotated[float | None, typer.Option(min=0, help="Stop after these minutes. A later run goes on.")] = None,
    timeout: Annotated[float, typer.Option(min=1, help="The seconds after which a candidate counts as hung.")] = 120,
    jobs: JobsOption = None,
    ray: RayOption = None,
    plot: Annotated[Path | None, typer.Option(help="The default is beside the tuning file, as .png.")] = None,
) -> None:
    """Find, check and record the quickest kernel for each shape."""
    loaded = loader.load(config)
    kernels = [member.design.kernel for member in loaded.members.values()]
    for name in {*(names or ())} - (known := {name for kernel in kernels for name in (kernel.name, kernel.family)}):
        raise UsageError(f"--kernel: {config} has no kernel named {name!r}. {suggestion(name, sorted(known))}")
    chosen = {kernel.name: sizes for kernel, sizes in selection.shapes_by_kernel(kernels, shapes or ()).items()}
    if not (wanted := subjects(loaded, names or (), chosen)):
        raise UsageError("there is nothing to tune. Give the kernels `shapes` in the config, or pass --shape.")
    path = loaded.tuning or config.with_name("tuned.json")
    common.check_output(path)
    common.check_image("--plot", plot := plot or path.with_suffix(".png"))
    workers = _workers(ray, len(wanted))
    able = selection.runnable(
        [*dict.fromkeys(x.members[0].kernel for x in wanted)], workers[0].call(timeout, driver.device, 0)
    )
    wanted = [x for x in wanted if x.members[0].kernel in able]
    building = functools.partial(common.compile_with_progress, jobs=jobs, ray=ray)
    seconds = math.inf if budget is None else 60 * budget
    search = Search(
        workers,
        workers if ray else [LocalWorker() for _ in range(min(jobs or len(os.sched_getaffinity(0)), MAX_CHECKERS))],
        building,
        path,
        candidates,
        seconds,
        timeout,
        functools.partial(print, file=sys.stderr),
    )
    results = [entry for _, entry in track(search.run(wanted), "Tuning", len(wanted))]
    if entries := [entry for entry in results if entry]:
        _show(entries, plot)
        print(f"Wrote {path} and {plot}." + f" Add `tuning: {path.name}` to {config}." * (not loaded.tuning))
    if not search.finished:
        print(f"The budget ended after {len(results)} of {len(wanted)} shapes. Run this again to go on.")
    if failed := results.count(None):
        raise CheckError(f"{failed} of {len(wanted)} shapes could not be tuned.")


def _workers(ray: str | None, most: int) -> Sequence[Worker]:
    if not ray:
        driver.device(0)
        common.require("torch")
        return [LocalWorker()]
    if not (gpus := int(cluster.connect(ray).cluster_resources().get("GPU", 0))):
        raise UsageError(f"--ray {ray}: the cluster has no GPU.")
    return [RayWorker(ray) for _ in range(min(gpus, most))]


def _show(entries: Sequence[Entry], plot: Path) -> None:
    from matplotlib.figure import Figure

    rows = []
    for x in entries:
        times = (f"{us:,.1f}" if us else "" for us in (x.default_us, x.us, x.peer_us))
        gains = (f"{us / x.us:.3f}" if us else "" for us in (x.default_us, x.peer_us))
        winner = {**x.keys, "schedule": x.schedule, "splits": x.splits}
        changes = ", ".join(f"{key}: {show(value)}" for key, value in winner.items() if value)
        rows.append((x.kernel, shape_text(x.shape), *times, *gains, changes))
    common.print_table(
        ("kernel", "shape", "default µs", "tuned µs", "peer µs", "over default", "over peer", "changes"), rows
    )
    for name, gains_of in (
        ("default", [x.default_us / x.us for x in entries]),
        ("peer", [x.peer_us / x.us for x in entries if x.peer_us]),
    ):
        if gains_of:
            print(
                f"Over the {name}: geometric mean {statistics.geometric_mean(gains_of):.3f}, lowest {min(gains_of):.3f}"
            )

    figure = Figure(figsize=(9, min(1.2 + 0.45 * len(entries), 100)), layout="constrained")
    axes = figure.subplots()
    for offset, (name, key) in enumerate((("default", "default_us"), ("tuned", "us"), ("peer", "peer_us"))):
        speeds = [x.default_us / (getattr(x, key) or math.inf) for x in entries]
        axes.barh([index + 0.27 * (offset - 1) for index in range(len(entries))], speeds, 0.27, label=name)
    axes.set_yticks(range(len(entries)), [f"{row[0]} {row[1]}" for row in rows], fontsize=8)
    axes.set(xlabel="speed over the default's", ylim=(len(entries) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=3)
    figure.savefig(plot, dpi=110)
