"""Prunes each shape's candidates by the model, compiles the rest, and races them."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from cutlass_codegen.runtime.core.program import Program

from ..build import Outcome
from ..config import tuned
from ..errors import CheckError
from ..ops import helpers_of
from ..prebuilt import Built
from ..render import Design, render
from . import trials
from .journal import Journal
from .subjects import Subject
from .trials import Race, Ranking
from .workers import Worker

FINALISTS = 3
NOISE = 0.01  # the least gain for which the default is given up

T = TypeVar("T")
Item = TypeVar("Item")


class _OutOfTimeError(Exception):
    pass


@dataclass
class Search:
    workers: Sequence[Worker]  # each has a GPU to itself
    checkers: Sequence[Worker]  # these may share one, since the reference takes most of their time
    compile: Callable[[Sequence[Program]], Iterable[Outcome]]
    path: Path
    most: int  # candidates for a shape
    budget: float  # in seconds, as is the next
    timeout: float
    warn: Callable[[str], None]
    finished: bool = False
    _built: dict[str, Outcome] = field(default_factory=dict)

    def run(self, subjects: Sequence[Subject]) -> Iterator[tuple[Subject, tuned.Entry | None]]:
        """Yields each subject once its winner is in the file, until the budget is spent."""
        self._deadline, self._writing = time.monotonic() + self.budget, threading.Lock()
        self._journal = Journal(self.path.with_name(f"{self.path.name}.partial"))
        try:
            self._build([helper for x in subjects for helper in helpers_of(x.members[0].kernel)])
            rankings = dict(zip(map(id, subjects), self._each(self.workers, subjects, self._rank), strict=True))
            entrants = {
                name: (subject, ranking.gpu)
                for subject in subjects
                if (ranking := rankings[id(subject)])
                for name in self._shortlist(ranking)
            }
            self._build([subject.candidates[name].design for name, (subject, _) in entrants.items()])
            checks = self._each(self.checkers, [*entrants], lambda worker, x: self._verify(worker, x, *entrants[x]))
            self._right = {name for name, right in zip(entrants, checks, strict=True) if right}
            for worker in {*self.checkers} - {*self.workers}:
                worker.stop()
            winners = self._each(self.workers, subjects, lambda worker, x: self._tune(worker, x, rankings[id(x)]))
            yield from zip(subjects, winners, strict=True)
        except _OutOfTimeError:
            return
        finally:
            for worker in (*self.workers, *self.checkers):
                worker.stop()
        self._journal.finish()
        self.finished = True

    def _each(self, workers: Sequence[Worker], items: Sequence[Item], work: Callable[[Worker, Item], T]) -> Iterator[T]:
        """An item keeps to one worker, so that its times come from one GPU."""
        idle = queue.SimpleQueue[Worker]()
        for worker in workers:
            idle.put(worker)

        def borrow(item: Item) -> T:
            worker = idle.get()
            try:
                return work(worker, item)
            finally:
                idle.put(worker)

        with ThreadPoolExecutor(len(workers)) as threads:
            try:
                yield from threads.map(borrow, items)
            except BaseException:
                self._deadline = 0  # so that the other threads stop at their next call
                raise

    def _call(self, worker: Worker, function: Callable[..., T], *arguments: Any) -> T:
        if time.monotonic() > self._deadline:
            raise _OutOfTimeError
        return worker.call(self.timeout, function, *arguments)

    def _build(self, designs: Sequence[Design]) -> None:
        for outcome in self.compile([render(x) for x in {x.kernel.name: x for x in designs}.values()]):
            self._built[outcome.program.name] = outcome
            if time.monotonic() > self._deadline:
                raise _OutOfTimeError

    def _ready(self, design: Design) -> Built:
        if (outcome := self._built[design.kernel.name]).binary is None:
            raise CheckError(outcome.error)
        return Built(design.kernel, outcome.binary)

    def _helpers(self, subject: Subject) -> list[Built]:
        return [self._ready(helper) for helper in helpers_of(subject.members[0].kernel)]

    def _rank(self, worker: Worker, subject: Subject) -> Ranking | None:
        members, candidates = (
            [x.kernel for x in subject.members],
            [x.design.kernel for x in subject.candidates.values()],
        )
        try:
            return self._call(worker, trials.rank, members, candidates, self._helpers(subject), subject.shape)
        except CheckError as error:
            self.warn(f"{members[0].family} on {subject.shape}: {error}")
            return None

    def _shortlist(self, ranking: Ranking) -> list[str]:
        return [*dict.fromkeys([ranking.default, *sorted(ranking.estimates, key=ranking.estimates.__getitem__)])][
            : 1 + self.most
        ]

    def _attempt(self, gpu: str, names: Sequence[str], on: object, find: Callable[[], Any]) -> Any:
        """A failure is remembered too, so that a resumed run does not hang on it again."""

        def guarded() -> Any:
            try:
                return {"found": find()}
            except CheckError as error:
                self.warn(f"'{names[0]}' is left out: {error}")
                return {"found": None}

        digests = [self._built[name].program.digest for name in names]
        return self._journal.once((gpu, digests, on), guarded)["found"]

    def _verify(self, worker: Worker, name: str, subject: Subject, gpu: str) -> bool:
        def verify() -> bool:
            built = self._ready(subject.candidates[name].design)
            return self._call(worker, trials.verify, built, self._helpers(subject)) is None

        return bool(self._attempt(gpu, [name], "verify", verify))

    def _tune(self, worker: Worker, subject: Subject, ranking: Ranking | None) -> tuned.Entry | None:
        if ranking is None:
            return None
        helpers, shape = self._helpers(subject), subject.shape

        def ready(name: str) -> Built:
            return self._ready(subject.candidates[name].design)

        attempt = functools.partial(self._attempt, ranking.gpu)

        def race(entrants: Sequence[tuple[str, Any]], final: bool = False) -> Race:
            built = [(ready(name), options) for name, options in entrants]
            return self._call(worker, trials.race, ready(ranking.default), built, helpers, shape, final)

        heats = []
        for name in self._shortlist(ranking):
            if heat := name in self._right and attempt(
                [name, ranking.default], shape, functools.partial(race, [(name, None)])
            ):
                heats += [(us / heat[0], *run) for us, *run in heat[2]]
            elif name == ranking.default:  # there is nothing to compare the others with
                return None
        finalists = [(name, options) for _, name, options in sorted(heats, key=lambda heat: heat[0])[:FINALISTS]]
        if not (
            found := attempt([name for name, _ in finalists], (shape, finalists), lambda: race(finalists, final=True))
        ):
            return None
        final = Race(*found)
        us, name, options = min(final.times, key=lambda run: run[0])
        if us > final.default_us * (1 - NOISE):
            name, options = ranking.default, {}
        # The least of several noisy times flatters its owner, so the figures come from a race that chooses nothing.
        if not (found := attempt([name], (shape, "again", options), lambda: race([(name, options)], final=True))):
            return None
        final = Race(*found)
        stays = (name, options) == (ranking.default, {})  # two times of one kernel would differ only by noise
        us = final.default_us if stays else final.times[0][0]
        _, member, keys = subject.candidates[name]
        times = {"us": us, "default_us": final.default_us, "peer_us": final.peer_us}
        rounded: dict[str, Any] = {key: x and round(x, 1) for key, x in times.items()}
        entry = tuned.Entry(kernel=member, shape=shape, keys=keys, sizes=ranking.sizes, **options, **rounded)
        with self._writing:
            tuned.record(self.path, ranking.gpu, entry, rivals=[x.kernel.name for x in subject.members])
        return entry
