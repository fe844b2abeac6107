"""One kernel of each kind, and every helper, under compute-sanitizer."""

import os
import shutil

import pytest

from ..support.helpers import run_python

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

# Without torch's allocator, a tiny array ends its allocation.
SOURCE = """
    import sys, torch, codegen
    from tests.support.operations import KINDS, WITH_EPILOGUES, assert_near, make_call
    jit = codegen.jit(arch=sys.argv[1])
    for kind in KINDS:
        for size in ("tiny", "deep"):
            call = make_call(kind, size)
            assert_near(call(jit, sms=12), exact := call.exact())
        if kind in WITH_EPILOGUES:
            c = torch.ones(exact.shape, dtype=torch.bfloat16).cuda()
            assert_near(call(jit, epilogue="acc + beta * c[m, n]", beta=2, c=c, sms=12), exact + 2)
    for dtype in (torch.float32, torch.int8, torch.float8_e4m3fn)[: 2 + (torch.cuda.get_device_capability() >= (8, 9))]:
        a, b = (torch.ones(rows, 520).to(dtype).cuda() for rows in (70, 40))
        assert (jit.gemm(a, b.T, splits=3).cpu() == 520).all()
    short = torch.ones(4, 12, 197, 64, dtype=torch.bfloat16).cuda()
    assert (jit.attention(short, short, short, sms=12).cpu() - 1).abs().max() < 0.01
    if sys.argv[1] == "sm_90a":
        cache = short.to(torch.float8_e4m3fn)
        assert (jit.attention(short[:, :, :2], cache, cache, sms=12).cpu() - 1).abs().max() < 0.01
        narrow, weight = torch.ones(200, 768).to(cache.dtype).cuda(), jit.quantize(torch.ones(768, 520).half().cuda())
        assert (jit.gemm(narrow, weight, sms=4).cpu() == 768).all()
    assert (jit.quantize(torch.ones(130, 3).half().cuda()).to("cpu").dequantize() == 1).all()
    print("finished")
"""


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing(arch, tool):
    prefix = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    printed = run_python(SOURCE, arch, prefix=prefix, env=environment, timeout=550)
    assert "finished" in printed
    assert "0 errors" in printed
