"""Which kernels serve attention's backward pass, and which is the quickest."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core import manifest
from ...core.archs import HOPPER_SKELETON, facts
from ...core.driver import Device
from ...core.errors import ArgumentError
from ...core.manifest import Kernel
from ...integers import ceil_div
from ...planning.planner import Planner
from ...planning.select import Estimate, Selection
from ..attention import choose as forward
from ..attention.schedule import Problem
from ..attention.spec import spec_of
from .infer import Checked

# These are not fitted to measurements.
_HOPPER_MULTIPLIES = 2.6e6  # by one SM's wgmma in a µs
_LAUNCHES_US, _TILE_US = 6.0, 2.0


@dataclass(frozen=True)
class Spec:
    """Beside the keys that the forward pass has."""

    gradients: tuple[str, ...]  # the score's arrays that it gives them for
    together: bool  # one tile gives those of both K and V
    chained: bool = False  # and its term of Q's


@functools.lru_cache(maxsize=4096)
def own_spec(kernel: Kernel) -> Spec:
    return manifest.decode(Spec, kernel.spec, f"the manifest's kernel '{kernel.name}'")


@dataclass(frozen=True)
class Request(forward.AttentionRequest):
    gradients: tuple[str, ...] = ()
    both_sides: bool = True  # it wants Q's gradient, and K's or V's

    def config(self) -> dict[str, object]:
        return super().config() | {"name": f"{self.op}_{self.dtype}_d{self.head_dim}", "gradients": [*self.gradients]}

    def serving(self, kernels: Sequence[Kernel], name: str | None) -> Sequence[Kernel]:
        """Of those that give enough gradients, the ones that give the fewest."""
        enough = [x for x in kernels if {*own_spec(x).gradients} >= {*self.gradients}]
        if name and not enough:
            raise ArgumentError(f"kernel '{name}' lacks some of the gradients {[*self.gradients]}. Add `gradients`.")
        found = super().serving(enough, name)
        fewest = [x for x in found if len(own_spec(x).gradients) == min(len(own_spec(y).gradients) for y in found)]
        return fewest[:1] if self.invariant else fewest

    def estimate(self, kernel: Kernel, problem: Problem, device: Device, sms: int) -> Estimate:
        wasteful = own_spec(kernel).chained and not self.both_sides
        return Estimate(estimate_us(kernel, problem, device, sms) * (1 + wasteful))


def estimate_us(kernel: Kernel, problem: Problem, device: Device, sms: int) -> float:
    (rows, block), hopper = spec_of(kernel).tile, kernel.skeleton == HOPPER_SKELETON
    queries, keys, (left, right, _) = problem.queries, problem.keys, problem.window
    seen = min(1.0, (min(left, max(queries, keys) / 2) + min(right, max(queries, keys) / 2) + rows) / max(keys, 1))
    rate = _HOPPER_MULTIPLIES if hopper else facts(device.arch).multiplies / 2
    block_us = rows * block * problem.columns / 2 / rate  # of one product
    heads = problem.batches * problem.heads
    of_q = heads * ceil_div(queries, rows), 3 * ceil_div(keys, block)
    products = (5 - own_spec(kernel).together) * problem.group * ceil_div(queries, block)
    tiles: tuple[tuple[int, int], ...] = of_q, (heads // problem.group * ceil_div(keys, rows), products)
    if own_spec(kernel).chained:
        tiles = ((tiles[1][0], 5 * problem.group * ceil_div(queries, block)),)
    times = [(count, _TILE_US + seen * each * block_us) for count, each in tiles]
    return _LAUNCHES_US + max(sum(count * us for count, us in times) / sms, *(us for _, us in times))


class Chosen(NamedTuple):
    checked: Checked
    problem: Problem
    selection: Selection


def choose(planner: Planner, checked: Checked) -> Chosen | None:
    call = checked.forward
    forward.check_limits(call)
    keys = dataclasses.asdict(forward.request_of(call, hopper=False))
    keys |= {"op": "attention_backward", "v_layout": "row", "v_layouts": ("row",), "usable_v": ("row",), "sinks": False}
    keys["invariant"] = planner.invariant
    both_sides = "q" in checked.gradients and bool({"k", "v"} & checked.gradients.keys())
    selector = planner.selector(Request(**keys, gradients=tuple(sorted(checked.of_operands)), both_sides=both_sides))
    if not any(x.elements for x in (*checked.gradients.values(), *checked.of_operands.values())):
        return None
    problem = forward.problem_of(call)
    sizes = *call.q.shape[:3], call.keys, problem.group, 1 + bool(call.options.causal)
    return Chosen(checked, problem, selector.select(problem.bucket(), sizes))
