"""Worker processes, none of which outlives the command that started it."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

# A pool then waits for ever to write to its dead workers. Debian 12 has 3.11.2.
_FEEDER_HANGS = sys.version_info[:3] < (3, 11, 5)


class Pool(ProcessPoolExecutor):
    def __init__(self, workers: int) -> None:
        super().__init__(workers, multiprocessing.get_context("spawn"), _start_worker)

    def kill(self) -> None:
        """Ends the workers at once, since a compile or a hung kernel would not notice a request."""
        for process in list((self._processes or {}).values()):
            process.kill()
        if _FEEDER_HANGS and (queue := vars(self)["_call_queue"]):
            queue._reader.close()
        self.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """Ctrl-C reaches the workers too. If one died of that, its work would be reported as failed."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP unwind the stack as Ctrl-C does, which ends workers and removes temporary files."""
    in_main = threading.current_thread() is threading.main_thread()
    taken = [x for x in (signal.SIGTERM, signal.SIGHUP) if in_main and signal.getsignal(x) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
