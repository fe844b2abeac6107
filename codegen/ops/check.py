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


def shape_text(shape: dict[str, int]) -> str:
    """As `--shape` takes it, without the sizes that are 1 by default."""
    optional = ("batch", "group", "groups", "stride")
    return ",".join(f"{key}={size}" for key, size in shape.items() if size > 1 or key not in optional)
