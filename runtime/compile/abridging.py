"""CuTe's headers without the instructions that a program does not name, which take most of the time to parse them.

Only declarations are left out. So a program either compiles to the same cubin, or fails and gets the whole headers.
"""

import functools
import re
from pathlib import Path

from ..core.program import Program

# Each has a section for each wgmma, between rules of slashes.
_CATALOGUES = (
    *("arch/mma_sm90", "arch/mma_sm90_gmma", "arch/mma_sm90_gmma_ext"),
    *("atom/mma_traits_sm90_gmma", "atom/mma_traits_sm90_gmma_ext"),
)
_UNUSED = {  # with what stands in for each
    **dict.fromkeys(("arch/mma_sm90_gmma_sparse", "atom/mma_traits_sm90_gmma_sparse"), b""),
    **dict.fromkeys(("atom/mma_traits_sm100", "atom/mma_traits_sm120", "atom/mma_traits_sm120_sparse"), b""),
    **dict.fromkeys(("algorithm/cooperative_copy", "algorithm/cooperative_gemm", "atom/copy_traits_sm100_tma"), b""),
    "atom/copy_traits_sm100": b"namespace cute { struct SM100_TMEM_LOAD_32dp32b32x; }",  # a template's default
}
_INSTRUCTION = re.compile(rb"_(64x\d+x\d+_\w+?_[RS]S)")
_RULE = b"/" * 100


def abridged_headers(program: Program, cutlass: Path) -> dict[str, bytes]:
    """By the names that they are included by. `cutlass` is the folder that has the whole ones."""
    catalogues = {name: _sections(cutlass / f"cute/{name}.hpp") for name in _CATALOGUES}
    wanted = {*_INSTRUCTION.findall(program.source)}
    wanted |= {sections[0][0] for sections in catalogues.values()}  # a header's preamble runs into its first section
    kept = {name: b"".join(text for key, text in sections if key in wanted) for name, sections in catalogues.items()}
    return {f"cute/{name}.hpp": text for name, text in (kept | _UNUSED).items()}


@functools.cache
def _sections(header: Path) -> list[tuple[bytes, bytes]]:
    """Each with the first instruction that it names, or with nothing."""
    return [(x[1] if (x := _INSTRUCTION.search(text)) else b"", text) for text in header.read_bytes().split(_RULE)]
