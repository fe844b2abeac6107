"""What an operation is to the generator's shared code."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.manifest import Kernel

from .bench.workloads import Benchmarks
from .checks.calls import Call, Case, shape_text
from .checks.inputs import Comparison, Inputs
from .config.backward import Gradients
from .config.fields import KernelConfig, Section
from .render import Design

Spec = dict[str, Any]  # a kernel's, as the manifest holds it
Shape = dict[str, int]  # the sizes of one problem


@dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    name: str  # which is also that of its method in the runtime
    aliases: tuple[str, ...] = ()
    also_serves: tuple[str, ...] = ()  # methods of the runtime that have no kernels of their own

    # The config.
    config: type[KernelConfig]
    shapes: type[Section]  # the sizes of a problem, in the config and on the command line
    design: Callable[[Any, str], Design]  # applies the rules to a config in a named family, or raises RuleError
    advice: Callable[[Any, str], str]  # the nearest value of a key that makes a refused config legal
    fault: Callable[[Spec, Shape], str]  # why a kernel cannot run a problem, or nothing
    helpers: Callable[[Spec], Iterable[str]]  # the helper kernels that a call of a kernel may launch
    gradient_kernels: Gradients | None = None  # if its config has `backward`

    # The JIT and the tuner.
    candidates: Callable[[Any, str, int], Iterable[Design]]  # for a request, an architecture and a count of SMs
    shortlist: Callable[[Any, Sequence[Kernel], Any, Device, int], Sequence[Kernel]] | None = (
        None  # as `Generator` has it
    )
    tunings: Callable[
        [Any], Iterable[dict[str, Any]]
    ]  # values of a config's keys to try. The rules have not seen them.
    peer: Callable[[Inputs], Callable[[], Any] | None] = lambda inputs: None  # torch's nearest thing, if it has one

    # Checking.
    call: Callable[[Spec, Shape], Call]  # with which a kernel runs a problem
    with_every_output: Callable[[Call], Call] = lambda call: call  # the same, asking for the optional outputs too
    awkward_cases: Callable[[Spec, int], Iterable[Case]]  # for a kernel on this many SMs
    compare: Comparison
    shape_text: Callable[[Shape], str] = shape_text

    # `explain` and `bench`.
    explain: Callable[[Design, Shape | None, Device], dict[str, Any]]  # a kernel's budgets and schedule, as plain data
    describe: Callable[[dict[str, Any]], Iterable[str]]  # that data, with the kernel's name and spec, as lines of text
    draw: Callable[[dict[str, Any], Path], None] | None = None  # and as an image
    benchmarks: Benchmarks
