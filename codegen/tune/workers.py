"""Runs calls in another process, so that one that hangs or crashes costs only itself."""

import abc
import os
from collections.abc import Callable
from typing import Any, TypeVar

from .. import cluster, processes
from ..errors import CheckError

T = TypeVar("T")


class Worker(abc.ABC):
    """Starts when it is first called, and again after a failure, which may have left its CUDA context unusable."""

    def call(self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        """Every failure becomes a CheckError."""
        try:
            result: T = self._call(seconds, function, arguments)
        except CheckError as error:
            raise CheckError(str(getattr(error, "cause", error))) from None
        except Exception as error:
            self.stop()
            cause = getattr(error, "cause", error)  # Ray wraps it
            timed_out = isinstance(error, TimeoutError)
            raise CheckError(f"it was stopped after {seconds:g} s." if timed_out else f"it failed: {cause}") from None
        return result

    @abc.abstractmethod
    def stop(self) -> None: ...

    @abc.abstractmethod
    def _call(self, seconds: float, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any: ...


class LocalWorker(Worker):
    _pool: processes.Pool | None = None

    def stop(self) -> None:
        if self._pool:
            self._pool.kill()
            self._pool = None

    def _call(self, seconds: float, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if not self._pool:
            self._pool = processes.Pool(1)
            self._pool.submit(os.getpid).result()  # starting is not a hang
        return self._pool.submit(function, *arguments).result(seconds)


class _Actor:
    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        return function(*arguments)


class RayWorker(Worker):
    """Holds one of the cluster's GPUs."""

    def __init__(self, address: str) -> None:
        self._ray = cluster.connect(address)
        self._actor: Any = None

    def stop(self) -> None:
        if self._actor:
            self._ray.kill(self._actor)
            self._actor = None

    def _call(self, seconds: float, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        if not self._actor:
            self._actor = self._ray.remote(num_gpus=1)(_Actor).remote()
            self._ray.get(self._actor.run.remote(os.getpid, ()))  # waiting for a free GPU is not a hang
        return self._ray.get(self._actor.run.remote(function, arguments), timeout=seconds)
