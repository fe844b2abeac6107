"""`codegen bench`."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from cutlass_codegen import runtime
from cutlass_codegen.runtime import epilogue
from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.core.bundle import Bundle
from cutlass_codegen.runtime.dtypes import FLOATS

from ..bench import report
from ..bench.plot import write_plot
from ..bench.workloads import ShapeOptions, Workload, read_suites, suite_names
from ..config import fields
from ..errors import UsageError
from ..ops import ALIASES, OPERATIONS
from ..resolver import Resolver
from .common import ShapesOption, check_image, check_output, compile_with_progress, print_table, require
from .selection import parse_shape

OWN_MODULES = (
    "training",
    "models",
    "portable",
    "host",
    "overhead",
)  # the suites that are more than a list of workloads
DEFAULT_SUITES = {name: operation.benchmarks.default_suite for name, operation in OPERATIONS.items()}
BENCHMARKS = [operation.benchmarks for operation in OPERATIONS.values()]
SUITES = [*suite_names(BENCHMARKS), *OWN_MODULES]


def suites(seed: int = 0) -> dict[str, list[Workload]]:
    return read_suites(BENCHMARKS, seed)


def bench(
    names: Annotated[
        list[str] | None,
        typer.Option("--suite", help=f"{', '.join(SUITES)} or all. May be repeated."),
    ] = None,
    op: Annotated[
        str,
        typer.Option(
            help=f"Without --suite or --shape, time this operation's first suite: {', '.join(DEFAULT_SUITES)}."
        ),
    ] = "gemm",
    match: Annotated[
        list[str] | None, typer.Option(help="Time only a suite's rows that have this text in them. May be repeated.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the shapes of sweep.")] = 0,
    shapes: ShapesOption = None,
    dtype: Annotated[str, typer.Option(help="Of each --shape.")] = "bf16",
    layout: Annotated[str, typer.Option(help="Of A and B in each GEMM --shape.")] = "row,col",
    formula: Annotated[str | None, typer.Option("--epilogue", help="Of each GEMM --shape; the peer has none.")] = None,
    bits: Annotated[int | None, typer.Option(min=2, max=8, help="Quantize B of each GEMM --shape.")] = None,
    head_dim: Annotated[int, typer.Option(min=1, help="Of each attention --shape.")] = 128,
    causal: Annotated[bool, typer.Option("--causal", help="Of each attention --shape.")] = False,
    bundle: Annotated[Path | None, typer.Option(help="Time this bundle's kernels instead of the JIT's.")] = None,
    arch: Annotated[
        str | None, typer.Option(help="Of the JIT's kernels. On an H100, sm_90 gives the portable ones.")
    ] = None,
    back_to_back: Annotated[
        bool, typer.Option("--back-to-back", help="Put no other kernel between calls, so that ours overlap each other.")
    ] = False,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the ratios here, as .png, .svg or .pdf.")] = None,
) -> None:
    """Check, then time, workloads beside cuBLAS, cuDNN, FlashAttention-2 and any installed specialist."""
    default = DEFAULT_SUITES[_option("--op", fields.choice(list(DEFAULT_SUITES), ALIASES), op)]
    chosen = [_option("--suite", _suite_among([*SUITES, "all"]), x) for x in names or [default] * (not shapes)]
    chosen = list(dict.fromkeys(SUITES if "all" in chosen else chosen))
    chosen += ["host"] if "overhead" in chosen and "host" not in chosen else []
    workloads = _listed_workloads(chosen, seed, match or ())
    workloads += _own_workloads(shapes or (), dtype, layout, formula, bits, head_dim, causal)
    if json:
        check_output(json)
    if plot:
        check_image("--plot", plot)
    catalog = Bundle(bundle) if bundle else Resolver(arch and _option("--arch", fields.arch, arch))
    device = driver.device(0)
    require("torch")
    import torch

    if not torch.cuda.is_available():
        raise UsageError("this torch has no CUDA, and the peers need it. Install a CUDA build of torch.")
    machine = {"gpu": device.name, "torch": str(torch.__version__)}
    results: list[report.Result] = []
    try:
        results.extend(_measure(workloads, catalog, back_to_back))
        for name in filter(chosen.__contains__, OWN_MODULES):
            results.extend(_module(name).measure(back_to_back))
    except torch.OutOfMemoryError:
        label = workloads[len(results)].label if len(results) < len(workloads) else "the suite"
        raise UsageError(f"{label} does not fit in the GPU's memory.") from None
    finally:  # what was measured before a failure is kept
        for suite, rows in report.by_suite(results).items():
            print_table(*report.table(rows), f"{suite} on {device.name}")
            print(f"{suite}: {report.summary(rows)}\n" * (suite not in ("host", "overhead")))
        if json and results:
            report.write_json(json, machine, results)
        if plot and results:
            write_plot(plot, machine, results)


def _module(name: str) -> Any:
    """These import torch."""
    return importlib.import_module(f"..bench.{name}", __package__)


def _measure(workloads: Sequence[Workload], catalog: Bundle | Resolver, back_to_back: bool) -> Iterator[report.Result]:
    from ..bench import contest

    library = runtime.Library(catalog, compile=True, cache_dir=None, repack="allow")
    needed = {name for workload in workloads for name in contest.kernels_of(library, workload)}
    if isinstance(catalog, Resolver):
        kernels = [catalog.kernel(name) for name in needed if name]
    else:
        kernels = [kernel for kernel in catalog.kernels if kernel.name in needed and not catalog.built(kernel)]
    for _ in compile_with_progress([catalog.program(kernel) for kernel in kernels]):
        pass  # into the cache, where the library finds them
    yield from (contest.measure(library, workload, back_to_back) for workload in workloads)


def _listed_workloads(chosen: Sequence[str], seed: int, texts: Sequence[str]) -> list[Workload]:
    shipped = suites(seed)
    workloads = [workload for name in chosen for workload in shipped.get(name, ())]
    for text in texts:
        if not any(text.casefold() in x.title.casefold() for x in workloads):
            example = f" One is {workloads[0].title!r}." if workloads else ""
            raise UsageError(f"--match {text!r}: no row of the chosen suites has that text.{example}")
    return [x for x in workloads if not texts or any(text.casefold() in x.title.casefold() for text in texts)]


def _own_workloads(
    shapes: Sequence[str], dtype: str, layout: str, formula: str | None, bits: int | None, head_dim: int, causal: bool
) -> list[Workload]:
    dtype = _option("--dtype", fields.choice(FLOATS), _option("--dtype", fields.dtype, dtype))
    orders = [_option("--layout", fields.order, word) for word in layout.split(",")]
    if len(orders) != 2:
        raise UsageError(f"--layout {layout!r}: expected the layouts of A and B, as in row,col.")
    _option("--epilogue", epilogue.parse, formula)
    options, workloads = ShapeOptions(dtype, (orders[0], orders[1]), formula, bits, head_dim, causal), []
    for op, sizes in map(parse_shape, shapes):
        if not (of_shape := OPERATIONS[op].benchmarks.of_shape):
            raise UsageError(f"--shape: {op} is timed only on its suites.")
        workloads.append(of_shape(sizes, options))
    return workloads


def _suite_among(known: Sequence[str]) -> Callable[[object], str]:
    return fields.choice(known, {name.replace("-", "_"): name for name in known})


def _option(flag: str, parse: Callable[[Any], Any], value: object) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
