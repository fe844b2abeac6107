"""GPU architectures: what an SM of each has, and which kernels it runs."""

import re
from typing import NamedTuple

HOPPER = "sm_90a"  # the only one with wgmma and TMA kernels; every other gets the portable ones
OLDEST = (8, 0)
# The families of kernels. Each is a folder of headers and templates, and a package of the generator's rules.
HOPPER_SKELETON, PORTABLE_SKELETON, UNSTAGED_SKELETON = SKELETONS = ("sm90", "sm80", "unstaged")
_RESERVED_BYTES = 1024  # of shared memory, that the driver keeps beside each block
_ORIN = (8, 7)
_NAME = re.compile(r"sm_([1-9][0-9]?)([0-9])a?")


class Arch(NamedTuple):
    cards: str
    shared_bytes: int  # the most for one block
    multiplies: float  # by one SM's mma.sync in a µs, of 16-bit elements into fp32
    # Of the first of the cards, to plan for where no GPU is present.
    sms: int
    bytes_per_us: float


ARCHS = {
    HOPPER: Arch("H100, H200", 232_448, 2.5e6, 132, 3.35e6),
    "sm_80": Arch("A100", 166_912, 1.35e6, 108, 2.04e6),
    "sm_86": Arch("A10, RTX 30", 101_376, 6.0e5, 72, 6.0e5),
    "sm_87": Arch("Orin", 166_912, 1.2e6, 16, 2.0e5),
    "sm_88": Arch("no card that we know of", 101_376, 6.0e5, 16, 2.0e5),
    "sm_89": Arch("L4, L40S, RTX 40", 101_376, 7.0e5, 58, 3.0e5),
    "sm_90": Arch("H100, with the slower portable kernels", 232_448, 2.5e6, 132, 3.35e6),
    "sm_100": Arch("B200", 232_448, 1.9e6, 148, 8.0e6),
    "sm_103": Arch("B300", 232_448, 1.9e6, 148, 8.0e6),
    "sm_110": Arch("Thor", 232_448, 1.6e6, 20, 2.7e5),
    "sm_120": Arch("RTX 5090", 101_376, 6.2e5, 170, 1.79e6),
    "sm_121": Arch("GB10", 101_376, 6.2e5, 48, 2.7e5),
}


def facts(name: str) -> Arch:
    """One that is not listed is taken to have the least shared memory of any."""
    return ARCHS.get(name, ARCHS["sm_120"])


def skeleton_for(name: str) -> str:
    return HOPPER_SKELETON if name == HOPPER else PORTABLE_SKELETON


def name_of(capability: tuple[int, int]) -> str:
    return HOPPER if capability == (9, 0) else "sm_{}{}".format(*capability)


def capability_of(name: str) -> tuple[int, int]:
    """(0, 0) for what is no architecture's name."""
    found = _NAME.fullmatch(name)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def holds(name: str, shared_bytes: int, blocks: int) -> bool:
    """Whether an SM has the shared memory for that many blocks."""
    return blocks * (shared_bytes + _RESERVED_BYTES) <= facts(name).shared_bytes + _RESERVED_BYTES


def runs_on(name: str, capability: tuple[int, int]) -> bool:
    """A cubin runs on the later GPUs of its own generation, but not between a Jetson and a card."""
    own = capability_of(name)
    return own == capability or (own[0] == capability[0] and own < capability and _ORIN not in (own, capability))


def launches_early(name: str) -> bool:
    """Whether its kernels are programmatic dependent launches, as `dependency.cuh` has it."""
    return capability_of(name) >= (9, 0)
