"""The outcome of running one kernel on one problem."""

from typing import NamedTuple


class Check(NamedTuple):
    kernel: str
    shape: str
    ratio: float  # of the worst element's error to its tolerance
    worst: str

    @property
    def passed(self) -> bool:
        return self.ratio <= 1
