"""A GEMM kernel's explanation, as text and as an image."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cutlass_codegen.runtime.product import derivatives

from ..targets.product import times

_BAR = 48
_LISTED_PIECES = 3


def describe(kernel: dict[str, Any]) -> Iterator[str]:
    spec, budget = kernel["spec"], kernel["budget"]
    mode = "ping-pong: two teams of " if spec["pingpong"] else "cooperative: " * (not budget["resident"])
    along_k = f" and {spec['cluster_k']} along K" if "cluster_k" in spec else ""
    cluster = f", cluster {times(spec['cluster'])}{along_k}" * (not budget["resident"])
    sharing = f", and {budget['threads'] // 32 // math.prod(spec['warps'])} along K" * (not spec["stages"])
    boxes = ", ".join(
        f"{name} {budget[name]['inner']}x{budget[name]['outer']}" for name in ("a", "b", "store") if name in budget
    )
    by = f" by {spec['dtype']['b']} in groups of {spec['group_size']}" if "group_size" in spec else ""
    by += "".join(
        f", {key} scaled by {times(block).replace('-1', 'all')}" for key, block in spec.get("scales", {}).items()
    )
    yield f"{kernel['name']}: {spec['dtype']['a']}{by} to {spec['dtype']['out']}, {spec['epilogue']}"
    if kernel["schedule"]:
        yield from _expected(**kernel["schedule"])
    yield f"  tile       {times(spec['tile'])}{cluster}, schedule {spec['schedule']}"
    yield f"  warps      {mode}{times(spec['warps'])}{sharing}; {threads_text(budget)}"
    yield f"  {kernel['mma']:10} {times(kernel['instruction'])}"
    yield f"  registers  {budget['accumulators']} of a thread's {budget['registers']} are accumulators"
    buffers = f", and {budget['store_buffers']} store buffers a warp" if "store_buffers" in budget else ""
    stages = f"{budget['stages']} stages of {budget['stage_bytes']:,}" if budget["stages"] else "no stages"
    yield f"  shared     {budget['shared_bytes']:,} of {budget['shared_limit']:,} bytes: {stages}{buffers}"
    yield from [f"  TMA boxes  {boxes}"] * (not budget["resident"])
    if "outputs" in spec or kernel["program"]["passes"] > 1:
        yield from _program(**kernel["program"])
    if derivatives.KEY in spec:
        yield from _derivative(spec[derivatives.KEY])
    yield from _tile(kernel["layout"])
    if kernel["schedule"]:
        yield from _schedule(kernel["schedule"])


def _expected(
    estimated_us: float, tflops: float, gb_per_s: int, demands_us: dict[str, float], **_: Any
) -> Iterator[str]:
    (limit, us), *others = demands_us.items()
    yield f"  expected   about {estimated_us:,} µs, {tflops} TFLOP/s and {gb_per_s:,} GB/s"
    yield f"  limit      {limit}, {us:,} µs; then {', and '.join(f'{name}, {x:,}' for name, x in others[:2])}"


def _program(outputs: dict[str, str], columns: int, passes: int, strip: list[int], trades: bool) -> Iterator[str]:
    yield f"  outputs    {', '.join(f'{target} in {dtype}' for target, dtype in outputs.items())}"
    traded = ", which the warps trade through shared memory" * trades
    count = f"{passes} pass{'es' * (passes > 1)}"
    yield f"  epilogue   {count} over each {columns} columns, in strips of {times(strip)}{traded}"


def _derivative(derivative: dict[str, Any]) -> Iterator[str]:
    kept = [x for x in derivative["forward"].split("; ") if x.partition("[")[0] in derivative["kept"]]
    parts = {"keeps": kept or ["nothing more"]}
    parts |= {f"step {index}": x["program"].split("; ") for index, x in enumerate(derivative["steps"], 1)}
    parts["gradients"] = [", ".join(f"{x} for {name}" for name, x in derivative["gradients"].items())]
    for title, lines in parts.items():
        yield from (f"  {title * (not index):10} {line}" for index, line in enumerate(lines))


def threads_text(budget: dict[str, Any]) -> str:
    return f"{budget['threads']} threads" + f", and {budget['resident']} blocks on an SM" * (
        (budget["resident"] or 1) > 1
    )


def _tile(groups: list[dict[str, Any]]) -> Iterator[str]:
    def label(first: int, end: int) -> str:
        return f"warp {first}" if end == first + 1 else f"warps {first}-{end - 1}"

    cells = {(tuple(rows), tuple(x["columns"])): label(*x["warps"]) for x in groups for rows in x["rows"]}
    slices, columns = (sorted({cell[axis] for cell in cells}) for axis in (0, 1))
    rule = " " * 15 + "+" + "--------------+" * len(columns)
    yield (" " * 16 + "".join(f"n {first}-{last - 1}".center(15) for first, last in columns)).rstrip()
    for rows in slices:
        yield rule
        yield f"m {rows[0]}-{rows[1] - 1} ".rjust(15) + "|" + "".join(cells[rows, x].center(14) + "|" for x in columns)
    yield rule


def _title(schedule: dict[str, Any]) -> str:
    tiles = schedule["tiles_m"] * schedule["tiles_n"] * schedule["batches"]
    return (
        f"{times(tuple(schedule['shape'][x] for x in 'mnk'))} on {schedule['sms']} SMs: {schedule['kind']},"
        f" {tiles} tiles of {times(schedule['cluster_tile'][:2])} by {schedule['k_tiles']} iterations,"
        f" {schedule['whole_tiles']} whole"
    )


def _schedule(schedule: dict[str, Any]) -> Iterator[str]:
    def length(piece: dict[str, int]) -> int:
        return piece["k_end"] - piece["k_begin"]

    longest = max(sum(map(length, worker["pieces"])) for worker in schedule["work"])
    yield f"  {_title(schedule)}"
    each = sorted(sum(map(length, worker["pieces"])) for worker in schedule["work"])
    busy = sum(each) / len(each) / longest * min(1, schedule["blocks"] / schedule["sms"])
    yield (
        f"  {schedule['blocks']} blocks take {each[0]} to {longest} iterations each, which keeps the SMs"
        f" {busy:.0%} busy; {schedule['scratch_bytes']:,} bytes of scratch"
    )
    who = "SMs" if schedule["blocks"] <= schedule["sms"] else "blocks"
    yield f"  {who:8} time: = a whole tile, # part of one       tile (m, n)[K iterations]"
    for worker in schedule["work"]:
        work, bar = worker["pieces"], ""
        for piece, end in zip(work, itertools.accumulate(map(length, work)), strict=True):
            if (width := round(end * _BAR / longest) - len(bar)) > 0:
                bar += ("=" if length(piece) == schedule["k_tiles"] else "#") * (width - 1) + "|"
        batched = schedule["batches"] > 1
        names = [f"{x['batch']}:" * batched + f"({x['m']}, {x['n']})[{x['k_begin']}:{x['k_end']}]" for x in work]
        if len(names) > _LISTED_PIECES + 1:
            names[1 : 1 - _LISTED_PIECES] = [f"({len(names) - _LISTED_PIECES} more)"]
        sms = "-".join(map(str, dict.fromkeys((worker["sms"][0], worker["sms"][-1]))))
        yield f"  {sms:8} {bar:{_BAR}}  {' '.join(names)}"


def draw(kernel: dict[str, Any], path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    schedule, figure = kernel["schedule"], Figure(figsize=(9, 4.5), layout="constrained")
    axes, shared = figure.subplots(), dict[tuple[int, ...], Any]()
    for worker in schedule["work"]:
        lengths = [piece["k_end"] - piece["k_begin"] for piece in worker["pieces"]]
        colours = [
            "0.85"
            if length == schedule["k_tiles"]
            else shared.setdefault((x["m"], x["n"], x["batch"]), colormaps["tab20"](len(shared) % 20))
            for x, length in zip(worker["pieces"], lengths, strict=True)
        ]
        spans = list(zip(itertools.accumulate([0, *lengths]), lengths, strict=False))
        axes.broken_barh(spans, (worker["sms"][0], len(worker["sms"])), facecolors=colours, edgecolor="white", lw=0.5)
    axes.set(
        xlabel="iterations along K (grey: whole tiles; one colour: the parts of a tile)",
        ylabel="SM" if schedule["blocks"] <= schedule["sms"] else "block",
    )
    axes.set(ylim=(max(schedule["sms"], schedule["blocks"]), 0), xlim=0)
    axes.set_title(f"{kernel['name']}\n{_title(schedule)}", fontsize=10)
    figure.savefig(path, dpi=100)
