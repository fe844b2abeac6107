"""Ways to leave a stream with a few of the SMs that a plan counts on. Each gives it, and what to call first."""

from cuda.bindings import driver as cuda

import codegen
from runtime.core import driver

from .gpu import randn


def green_context():
    import torch

    def check(result):
        return driver.check(result, "making a green context")

    whole = check(cuda.cuDeviceGetDevResource(0, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    description = check(cuda.cuDevResourceGenerateDesc(check(cuda.cuDevSmResourceSplitByCount(1, whole, 0, 8)), 1))
    context = check(cuda.cuGreenCtxCreate(description, 0, cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM))
    handle = check(cuda.cuGreenCtxStreamCreate(context, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    return torch.cuda.ExternalStream(int(handle)), lambda: None


def long_kernel():
    import torch

    kernels, other, big = codegen.jit(), torch.cuda.Stream(), randn(16384, 16384)
    return torch.cuda.Stream(), lambda: kernels.gemm(big, big.T, stream=other, sms=driver.device(0).sms - 6)


SCARCITY = {"green context": green_context, "long kernel": long_kernel}
