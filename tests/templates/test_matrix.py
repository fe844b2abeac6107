"""Every kernel of the matrix, through the real NVRTC and then on the GPU."""

import re

import hypothesis
import pytest
from hypothesis import strategies as st

from codegen import sass
from codegen.checks.verify import verify
from codegen.errors import RuleError
from codegen.helpers import HELPERS, helper
from codegen.render import render
from runtime.compile import cache
from runtime.core import driver
from runtime.core.archs import HOPPER

from ..support import matrix, programs
from ..support.helpers import design, library_of
from ..support.machine_code import overwritten_operands

PORTABLE_ARCHS = ("sm_80", "sm_86", "sm_89", "sm_120", "sm_100")
PORTABLE_SPILL_BYTES = 64  # the largest warp tiles use every register, and ptxas allots them differently on each
PROGRAM_SPILL_BYTES = 64  # the rules only estimate what a program's own values take


def slow_but_for_one_of_each_kind(cases):
    seen = set()
    for case in cases:
        spec = case.kernel.spec
        kind = (
            case.kernel.op.replace("3d", "2d"),
            spec.get("depthwise"),
            "patch" in spec,
            case.kernel.skeleton,
            getattr(case.context.get("geometry"), "product", None),
        )
        yield pytest.param(case, marks=[pytest.mark.slow] * (kind in seen))
        seen.add(kind)


def disassemble(cubin, folder):
    (folder / "kernel.cubin").write_bytes(cubin)
    return sass.disassemble(folder / "kernel.cubin")


@pytest.mark.parametrize("case", list(slow_but_for_one_of_each_kind(matrix.designs())), ids=matrix.describe)
def test_compiles_to_wgmma_and_tma_without_spills(case, tmp_path):
    spec = case.kernel.spec
    binary = cache.compile_cached(render(case))
    assert (binary.spill_bytes, binary.serialized) == (0, False)
    code = disassemble(binary.cubin, tmp_path)
    assert " LDL" not in code
    assert overwritten_operands(code) == []
    if spec.get("depthwise") or "patch" in spec:
        assert all(word in code for word in (["LDG.E.128"] if spec["depthwise"] else ["HMMA", "LDSM", "LDGSTS"]))
        return
    if spec["stages"] == 0:
        assert all((word in code) != ("empty" in spec) for word in ("HMMA", "BAR.SYNC"))
        assert "LDG.E.128" in code or "empty" in spec
        return
    if getattr(case.context["geometry"], "FORM", "") == "decoding":
        assert all(word in code for word in ("HMMA", "LDSM", "UTMALDG"))
        return
    if getattr(case.context["geometry"], "product", "") == "thin":
        assert all(word in code for word in ("HMMA", "LDSM", "UTMALDG", "UBLKCP"))
        assert "GMMA" not in code
        return
    op = "gemm" if "pointwise" in spec else case.kernel.op.removesuffix("_backward")
    assert ("IM2COL" in code) == op.startswith("conv")
    assert ("LDGSTS" in code) == (op not in ("gemm", "attention", "grouped_weight_grad") and "turned" not in spec)
    assert ("STAS" in code) == ("cluster_k" in spec)
    across = spec["tile"][0] if spec["warps"][0] == 1 else spec["tile"][1] // spec["warps"][1]
    across = spec["tile"][1] if op == "attention" else across
    counts = (1, 2, 4) if getattr(case.context["geometry"], "product", "") == "promoting" else (1,)
    assert any(f"GMMA.64x{across // count}x" in code for count in counts)
    assert "UTMALDG" in code
    assert ("UTMASTG" in code) == (op != "attention")
    assert ("MULTICAST" in code) == (max(spec.get("cluster", [1])) > 1)


def test_attention_stores_all_of_a_result_in_vectors(tmp_path):
    kernel = design(op="attention", head_dim=64, tile=[128, 128])
    assert disassemble(cache.compile_cached(render(kernel)).cubin, tmp_path).count("STG.E.128") == 4  # for two rows


@pytest.mark.parametrize(("running", "expected"), [(0, ["MOV R7, RZ"]), (1, ["MOV R7, RZ", "LDS.128 R4, [R0]"])])
def test_an_overwritten_operand_is_found(running, expected):
    lines = "HGMMA.64x8x16.F32 R24, R4, gdesc[UR4], R24, gsb0", "MOV R8, R4", "MOV R7, RZ"
    lines += f"WARPGROUP.DEPBAR.LE gsb0, {running:#x}", "LDS.128 R4, [R0]"
    assert overwritten_operands("".join(f"/*0000*/ {line};\n" for line in lines)) == expected


def portable_cases():
    """The architectures take the matrix in turn, and each has the first of every kind."""
    seen = set()
    for index in range(len(matrix.specs()[1])):
        first = matrix.portable_design(index, "sm_89")
        spec = first.kernel.spec
        op = first.kernel.op.replace("3d", "2d")
        kind = op, spec.get("depthwise"), "patch" in spec, "group_size" in spec, first.kernel.skeleton
        archs = [PORTABLE_ARCHS[index % len(PORTABLE_ARCHS)]] if kind in seen else PORTABLE_ARCHS
        yield from (matrix.portable_design(index, arch) or first for arch in archs)
        seen.add(kind)


@pytest.mark.parametrize("case", list(slow_but_for_one_of_each_kind(portable_cases())), ids=matrix.describe)
def test_compiles_to_mma_sync_and_cp_async(case, tmp_path):
    binary, entry = cache.compile_cached(render(case)), case.kernel.launch
    assert binary.spill_bytes <= PORTABLE_SPILL_BYTES
    assert binary.registers * entry.block * (entry.resident or 1) <= 65536
    code = disassemble(binary.cubin, tmp_path)
    assert not any(word in code for word in ("GMMA", "UTMA"))
    if "empty" in case.kernel.spec:
        return
    loads = "LDG.E.128" if case.kernel.spec.get("stages") == 0 else "LDGSTS"
    assert all(word in code for word in (["LDG.E.128"] if case.kernel.spec.get("depthwise") else ["MMA.168", loads]))


@pytest.mark.slow
@pytest.mark.parametrize("arch_name", PORTABLE_ARCHS)
def test_the_helper_kernels_compile_for_each_architecture(arch_name):
    assert {cache.compile_cached(render(helper(op, arch_name))).spill_bytes for op in HELPERS} == {0}


@pytest.mark.parametrize(
    "case",
    list(slow_but_for_one_of_each_kind([*programs.designs(HOPPER), *programs.designs("sm_89")[::2]])),
    ids=matrix.describe,
)
def test_a_program_compiles_with_no_floating_point_atomics(case, tmp_path):
    binary = cache.compile_cached(render(case))
    assert not binary.serialized
    assert binary.spill_bytes <= PROGRAM_SPILL_BYTES
    assert not re.search(r"\b(RED|ATOM)\S*\.(F16|BF16|F32|F64)", disassemble(binary.cubin, tmp_path))


def assert_verified(case, folder):
    library = library_of(folder, case)
    with driver.on_device(0):
        checks = list(verify(library, case.kernel, (), driver.device(0)))
    assert len(checks) >= 5
    assert [check for check in checks if not check.passed] == []


@pytest.mark.parametrize("case", matrix.designs(), ids=matrix.describe)
@pytest.mark.gpu
def test_matches_float64_on_awkward_shapes(case, tmp_path):
    assert_verified(case, tmp_path)


@pytest.mark.parametrize("index", range(len(matrix.specs()[1])))
@pytest.mark.gpu
def test_a_portable_kernel_matches_float64_on_awkward_shapes(portable_arch, index, tmp_path):
    assert_verified(matrix.portable_design(index, portable_arch) or pytest.skip("needs fp8"), tmp_path)


@pytest.mark.parametrize("op", matrix.FACTORS)
def test_every_legal_pair_of_values_is_in_the_matrix(op):
    covered = set().union(*map(matrix.pairs, matrix.chosen_rows(op)))
    assert all(matrix.pairs(row) <= covered for row in matrix.legal_rows(op))
    assert len({value for pair in covered for value in pair}) == sum(map(len, matrix.FACTORS[op].values()))


@st.composite
def gemm_specs(draw):
    groups_m, groups_n = draw(st.sampled_from([(2, 1), (1, 1), (3, 1), (1, 2), (2, 2), (4, 1), (1, 3)]))
    tile = [
        64 * groups_m * draw(st.integers(1, 2)),
        8 * groups_n * draw(st.integers(1, 32)),
        16 * draw(st.integers(1, 8)),
    ]
    keys = {"tile": tile, "warps": [4 * groups_m, groups_n], "pingpong": draw(st.booleans())}
    keys |= {
        "cluster": [draw(st.integers(1, 4)), draw(st.integers(1, 2))],
        "stages": draw(st.sampled_from(["auto", 2, 3])),
    }
    for factor in ("dtype", "layout", "epilogue"):
        keys |= draw(st.sampled_from(matrix.FACTORS["gemm"][factor]))
    return keys


@st.composite
def attention_specs(draw):
    keys = {"op": "attention", "tile": [64 * draw(st.integers(1, 4)), 16 * draw(st.integers(1, 16))]}
    keys |= {size: 8 * draw(st.integers(1, 32)) for size in ("head_dim", "head_dim_v")}
    for factor in ("layout", "score"):
        keys |= draw(st.sampled_from(matrix.FACTORS["attention"][factor]))
    return keys


@st.composite
def conv_specs(draw):
    keys = draw(gemm_specs())
    return {key: keys[key] for key in keys if key != "layout"} | {"op": "conv2d", "tile": [*keys["tile"][:2], 64]}


@st.composite
def portable_specs(draw):
    warps = [draw(st.sampled_from([1, 2, 2, 3, 4])) for _ in "mn"]
    tile = [count * draw(st.sampled_from([16, 32, 32, 48, 64])) for count in warps]
    keys = {"arch": "sm_80", "tile": [*tile, draw(st.sampled_from([32, 64]))], "warps": warps}
    for factor in ("dtype", "layout", "epilogue"):
        keys |= draw(st.sampled_from(matrix.FACTORS["gemm"][factor]))
    return keys


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [gemm_specs, attention_specs, conv_specs, portable_specs])
@hypothesis.settings(
    max_examples=3, phases=[hypothesis.Phase.generate], suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(data=st.data())
def test_a_spec_that_the_rules_accept_compiles(strategy, data):
    try:
        case = design(**data.draw(strategy()))
    except RuleError:
        hypothesis.reject()
    assert cache.compile_cached(render(case)).cubin.startswith(b"\x7fELF")
