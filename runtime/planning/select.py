"""Chooses a call's kernel. Every operation does so here, and says only what serves it and how long that would take."""

import abc
import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..core.driver import Device
from ..core.errors import ArgumentError
from ..core.manifest import Kernel
from ..tracing import fixed, opaque
from .store import KernelStore
from .tuning import Win, Wins

_BUCKETS = 4096  # that one selector remembers
_NEAR = 1.02  # two estimates that are within this factor are as good as equal

Problem = TypeVar("Problem")
Option = TypeVar("Option")


class Estimate(NamedTuple):
    us: float
    copies: bool = False  # an argument would have to be repacked
    excess_sms: int = 0  # by which one cluster is over the call's limit
    second_best: int = 0  # the greater loses a tie


class Request(abc.ABC):
    """What a call needs of a kernel, apart from its sizes. It is hashable, and a JIT designs kernels from it."""

    op: str

    @abc.abstractmethod
    def serving(self, kernels: Sequence[Kernel], name: str | None) -> Sequence[Kernel]:
        """Those that can run the call. If there are none, it raises an error that says why."""

    @abc.abstractmethod
    def estimate(self, kernel: Kernel, problem: Any, device: Device, sms: int) -> Estimate: ...

    @abc.abstractmethod
    def follows_tuning(self, kernel: Kernel) -> bool:
        """Whether this call is like those on which the kernel was tuned."""

    def brackets(self, problem: Any) -> Iterable[tuple[Any, Any]]:
        """As `by_brackets` takes them. Without any, each bucket is estimated for itself."""
        return ()

    def with_rows(self, problem: Any, rows: range) -> Iterable[Any] | None:
        """Its bucket for each count of rows. With None, any of the kernels may be needed."""
        return None


def agreeing(kernels: Sequence[Kernel], order_of: Callable[[Kernel], Hashable | None]) -> list[Kernel]:
    """For an invariant library: the largest set that adds in one order, or of several such the first."""
    sets: dict[Hashable, list[Kernel]] = {}
    for kernel in kernels:
        sets.setdefault(order_of(kernel), []).append(kernel)
    if not sets.keys() - {None}:
        raise ArgumentError(f"kernel '{kernels[0].name}' has a cluster_k, which an invariant library cannot use.")
    return max((found for order, found in sets.items() if order is not None), key=len)


def by_brackets(
    best: Callable[[Problem], tuple[float, Option]], problem: Problem, brackets: Iterable[tuple[Problem, Problem]]
) -> tuple[float, Option]:
    """The best option for a problem, and about its time. `best` is slow, and remembers its results.

    The brackets are ever closer pairs of problems, a smaller and a larger. Many problems share each pair. If both have
    the same best option, or take nearly the same time, the larger one's option is taken for all that lie between them.
    """
    for below, above in brackets:
        (least_us, option), found = best(below), best(above)
        if found[1] == option or found[0] <= _NEAR * least_us:
            return found
    return best(problem)


class Selection(NamedTuple):
    kernel: Kernel
    us: float
    sizes: tuple[int, ...] = ()  # by which a tuning knows the problem
    win: Win | None = None  # if these very sizes were tuned


class Selector:
    """The kernels that serve one request on one device, and which is the best for each bucket of sizes."""

    def __init__(
        self, store: KernelStore, request: Request, device: Device, sms: int, name: str | None, avoid_repacks: bool
    ) -> None:
        self.kernels = request.serving(store.offer(request, device, sms, name), name)
        self._store, self.request, self.device, self._sms = store, request, device, sms
        self._avoid_repacks = avoid_repacks
        self._review: Review | None = None
        self._wins = Wins([x for x in self.kernels if sms == device.sms and request.follows_tuning(x)], device.name)
        self._cached_best = functools.lru_cache(_BUCKETS)(self._best)
        self._cached_choice = opaque(functools.lru_cache(_BUCKETS)(self._choice))

    def select(self, problem: Hashable, sizes: tuple[int, ...]) -> Selection:
        """`problem` has each size rounded to its bucket, and `sizes` are exact, since tuning goes by those.

        A bucket's choice comes from its rounded sizes alone, so it does not depend on which call came first.
        """
        winner, win = self._wins.nearest(sizes)
        best = self._cached_choice(problem, winner)
        selection = Selection(fixed(best.kernel), best.us, sizes, win)
        return self._review(self, problem, selection) if self._review else selection

    def reviewed_by(self, review: "Review") -> "Selector":
        """One that shares what this remembers."""
        other = copy.copy(self)
        other._review = review
        return other

    def quickest(self, problem: Hashable, kernels: Sequence[Kernel]) -> Selection | None:
        """Of these, unless it would have to repack where the library avoids that."""
        estimates = ((x, self.request.estimate(x, problem, self.device, self._sms)) for x in kernels)
        able = [Selection(x, y.us) for x, y in estimates if not (y.excess_sms or (self._avoid_repacks and y.copies))]
        return min(able, key=lambda x: x.us, default=None)

    def for_rows(self, problem: Hashable, rows: range) -> set[Kernel]:
        """Those that it may choose for problems like this one, whose rows are in this range."""
        if (problems := self.request.with_rows(problem, rows)) is None:
            return {*self.kernels}
        return {self._cached_choice(x, None).kernel for x in problems} | {x for x in self.kernels if "tuned" in x.spec}

    def _choice(self, problem: Hashable, winner: Kernel | None) -> Selection:
        us, kernel = by_brackets(lambda x: self._cached_best(x, winner), problem, self.request.brackets(problem))
        return Selection(kernel, us)

    def _best(self, problem: Hashable, winner: Kernel | None) -> tuple[float, Kernel]:
        def rank(pair: tuple[Kernel, Estimate]) -> tuple[int, bool, float, int]:
            estimate = pair[1]
            return estimate.excess_sms, self._avoid_repacks and estimate.copies, estimate.us, estimate.second_best

        place = problem, self.device, self._sms
        kernels = [winner] if winner else self._store.shortlist(self.request, self.kernels, *place)
        kernel, estimate = min(((x, self.request.estimate(x, *place)) for x in kernels), key=rank)
        return estimate.us, kernel


Review = Callable[[Selector, Any, Selection], Selection]  # sees each choice with its problem, and may change it
