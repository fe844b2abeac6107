"""What there is to tune in a config, and the candidates for each."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..config.loader import Config
from ..config.member import Member, alike
from ..errors import RuleError
from ..ops import OPERATIONS
from ..render import Design


class Candidate(NamedTuple):
    design: Design
    member: str  # of the config
    keys: dict[str, Any]  # that turn it into this


class Subject(NamedTuple):
    """One shape, for those members of a family that serve the same call."""

    shape: dict[str, int]
    members: list[Design]
    candidates: dict[str, Candidate]


def subjects(config: Config, names: Sequence[str], shapes: dict[str, list[dict[str, int]]]) -> list[Subject]:
    """`shapes`, by the name of a member, take the place of the config's."""
    named = (x for x in config.members.values() if not names or {x.config.name, x.design.kernel.family} & {*names})
    found = []
    for members in alike(named):
        kernel = members[0].design.kernel
        if wanted := shapes.get(kernel.name, ()) if shapes else kernel.spec["shapes"]:
            candidates = _candidates(members)
            found += [Subject(shape, [x.design for x in members], candidates) for shape in wanted]
    return found


def _candidates(members: Sequence[Member]) -> dict[str, Candidate]:
    """A sweep's members; or else what the rules allow of the keys that the config leaves out."""
    found = [Candidate(x.design, x.design.kernel.name, {}) for x in members]
    if len(members) == 1:
        (member,), seen = members, {repr(members[0].design.kernel.spec)}
        tried = (
            {key: x for key, x in keys.items() if not member.config.fixes(key)}
            for keys in OPERATIONS[member.design.kernel.op].tunings(member.config)
        )
        for keys in {repr(keys): keys for keys in tried}.values():
            with contextlib.suppress(RuleError):
                if (spec := repr((design := member.variant(keys)).kernel.spec)) not in seen:
                    seen.add(spec)
                    found.append(Candidate(design, member.design.kernel.name, keys))
    return {candidate.design.kernel.name: candidate for candidate in found}
