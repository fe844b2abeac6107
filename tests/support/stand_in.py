"""A library that computes on the CPU, out of torch's sight as a kernel is. It tests the layers above the kernels."""

import functools

import numpy
import torch

import codegen
from codegen.ops.gemm import reference as products
from codegen.rehearsal import typical_device
from runtime import QuantizedWeight, epilogue
from runtime.dtypes import DTYPES, dtype_name
from runtime.ops.attention.infer import window_of
from runtime.ops.attention.spec import SCORE
from runtime.planning.dispatch import given_outputs
from runtime.planning.plan import call_of
from runtime.planning.planner import Planner
from runtime.planning.views import Layout, View

from . import reference


def library(kernels=None, plans=False):
    """It has `gemm`, and `attention` for arrays of four axes.

    With `plans`, each product is also planned for an H100, and `launched` has the kernels that it would take.
    """
    kernels = kernels or codegen.jit()
    kernels.calls, kernels.launched = [], {} if plans else None
    kernels._call = functools.partial(_call, kernels)
    return kernels


def _call(kernels, op, name, options, arrays, operands, named, out, stream, sms):
    kernels.calls.append(op.name)
    named = {**(operands or {}), **named}
    with numpy.errstate(all="ignore"):
        if op.name == "gemm":
            return _gemm(kernels, op, name, options, arrays, named, out)
        result = _attention(options, *map(_to_numpy, arrays), {key: _to_numpy(x) for key, x in named.items()})
    return torch.from_numpy(numpy.ascontiguousarray(result)).to(arrays[0].dtype)


def _to_numpy(x):
    return x.detach().double().numpy() if torch.is_tensor(x) else x


def _gemm(kernels, op, name, options, arrays, named, out):
    """The operation's own `infer` checks the call, and lays out its results."""
    outs = {} if out is None else dict(zip(*given_outputs(op, out), strict=True)) if type(out) is dict else {"out": out}
    tensors = [*arrays, *named.values(), *outs.values()]
    layouts = [_layout(x) if torch.is_tensor(x) else None for x in tensors]
    own = kernels._store.named(name)
    call = call_of(op, options, [*op.arrays, *named, *outs], layouts, len(tensors) - len(outs), name, own)
    checked = op.infer(call)
    call.check_outputs()
    if kernels.launched is not None:
        planner = Planner(kernels._store, typical_device("sm_90a"), 132, name, may_load=False)
        if chosen := op.choose(planner, checked):
            op.bind(planner, chosen)
        kernels.launched |= dict.fromkeys(x.kernel for x in planner.launches)
    tensors += [_allocated(x) for x in call.outputs[len(outs) :]]

    def viewed(view):
        return tensors[view.slot].detach().as_strided(view.shape, view.strides)

    if checked.quantized:
        parts = (named.get(f"b.{part}") for part in ("scales", "g_idx", "multipliers"))
        b = QuantizedWeight(arrays[1], next(parts), next(parts), options.packing, next(parts)).dequantize()
    else:
        b = viewed(checked.b)
    values = {key: _to_numpy(viewed(x) if isinstance(x, View) else named[key]) for key, x in checked.operands.items()}
    for key in (key for key, kind in checked.formula.operands if kind == "element"):
        values[key] = numpy.atleast_2d(values[key])
    expected = products.gemm(_to_numpy(viewed(checked.a)), _to_numpy(b), checked.types, values)
    for key, view in checked.outputs.views.items():
        result = torch.from_numpy(expected.expected(key).value.copy())
        viewed(view._replace(strides=tuple(x or 1 for x in view.strides))).copy_(result)
    results = {x.name: tensors[x.slot] for x in call.outputs}
    return call.result_type(*map(results.get, call.declared)) if call.result_type else results["out"]


def _layout(x):
    return Layout(tuple(x.shape), x.stride(), dtype_name(x.dtype), 0, x.data_ptr() % 16)


def _allocated(view):
    return torch.empty_strided(view.shape, view.strides, dtype=getattr(torch, DTYPES[view.dtype].array_name))


def _attention(options, q, k, v, operands):
    window, score = window_of(options.causal, options.window), epilogue.parse(options.score, SCORE)
    problem = reference.Attention(q, k, v, "bf16", window, options.scale, score, operands)
    out = numpy.stack([problem.expected(batch, slice(None), slice(None))[0].value for batch in range(len(q))])
    return out.swapaxes(1, 2) if options.out_layout == "bshd" else out
