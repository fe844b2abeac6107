"""What `choose` and `bind` are given: the device, its kernels, and a place to queue launches and take scratch."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.driver import Device
from ..core.manifest import Kernel
from ..integers import minimum, round_up
from .arguments import Values
from .select import Request, Review, Selector
from .store import KernelStore
from .views import SCRATCH, View

_SCRATCH_ALIGNMENT = 256
_BLOCKS_PER_SM = 64


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    values: Values  # a kernel takes those that its manifest names, and there may be more


class Outcome(NamedTuple):
    """What `bind` says of a call's main launch."""

    kernel: Kernel | None
    blocks: int
    estimated_us: float = 0.0
    schedule: object = "data_parallel"  # its `str` is the schedule's name
    sizes: tuple[int, ...] = ()  # by which a tuning knows the problem


@dataclass
class Planner:
    store: KernelStore
    device: Device
    sms: int  # that the call may use
    name: str | None = None  # of the kernel or family that the user has chosen
    avoid_repacks: bool = False
    may_load: bool = True  # a plan that is only described must not compile anything
    launches: list[Launch] = field(default_factory=list)
    repacks: list[str] = field(default_factory=list)  # the names of the arguments that are copied
    in_place: list[tuple[str, str]] = field(default_factory=list)  # an output, and an operand that it may be
    scratch_bytes: int = 0
    review: Review | None = None

    @property
    def invariant(self) -> bool:
        return self.store.invariant

    def selector(self, request: Request) -> Selector:
        """Raises if no kernel serves the request."""
        key = request, self.device, self.sms, self.name, self.avoid_repacks
        if key not in self.store.selectors:
            self.store.selectors.setdefault(key, Selector(self.store, *key))
        selector: Selector = self.store.selectors[key]
        return selector.reviewed_by(self.review) if self.review else selector

    def helper(self, op: str) -> Kernel:
        return self.store.helper(op, self.device)

    def max_clusters(self, kernel: Kernel) -> int | None:
        """How many of its clusters run at once, or None if the driver cannot be asked without a compile."""
        return self.store.max_clusters(kernel, self.device, self.may_load)

    def allocate(self, view: View) -> View:
        """Gives a view from `View.scratch` its place in the call's scratch."""
        assert view.slot == SCRATCH
        placed = view._replace(offset=self.scratch_bytes)
        self.scratch_bytes += round_up(view.span()[1] if view.elements else 1, _SCRATCH_ALIGNMENT)
        return placed

    def scratch(self, name: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> View:
        return self.allocate(View.scratch(name, shape, strides, dtype))

    def words(self, name: str, count: int) -> View | None:
        """Scratch for this many words of 4 bytes, unless there are none."""
        return self.scratch(name, (count,), (1,), "int32") if count else None

    def launch(self, kernel: Kernel, blocks: int, *groups: Values) -> None:
        self.launches.append(Launch(kernel, blocks, {name: x for group in groups for name, x in group.items()}))

    def looping_blocks(self, wanted: int) -> int:
        """The blocks for a kernel that loops over its work. Under an SM limit, each SM gets one."""
        return minimum(wanted, self.sms * (_BLOCKS_PER_SM if self.sms == self.device.sms else 1))
