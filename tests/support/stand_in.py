"""A library that computes on the CPU, out of torch's sight as a kernel is. It tests the layers above the kernels."""

import numpy
import torch

import codegen
from runtime import epilogue
from runtime.ops.attention.infer import window_of
from runtime.ops.attention.spec import SCORE

from . import reference


def library():
    """It has `gemm`, and `attention` for arrays of four axes."""
    kernels = codegen.jit()
    kernels._call, kernels.calls = lambda *arguments: _call(kernels.calls, *arguments), []
    return kernels


def _call(calls, op, name, options, arrays, operands, named, out, stream, sms):
    calls.append(op.name)
    given = {key: _to_numpy(x) if torch.is_tensor(x) else x for key, x in named.items()}
    with numpy.errstate(all="ignore"):
        result = {"gemm": _gemm, "attention": _attention}[op.name](options, *map(_to_numpy, arrays), given)
    return torch.from_numpy(numpy.ascontiguousarray(result)).to(arrays[0].dtype)


def _to_numpy(x):
    return x.detach().double().numpy()


def _gemm(options, a, b, operands):
    return reference.gemm(a, b, epilogue.parse(options.epilogue), operands, "fp32").value


def _attention(options, q, k, v, operands):
    window, score = window_of(options.causal, options.window), epilogue.parse(options.score, SCORE)
    problem = reference.Attention(q, k, v, "bf16", window, options.scale, score, operands)
    out = numpy.stack([problem.expected(batch, slice(None), slice(None))[0].value for batch in range(len(q))])
    return out.swapaxes(1, 2) if options.out_layout == "bshd" else out
