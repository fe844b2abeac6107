"""A library that computes on the CPU, out of torch's sight as a kernel is. It tests the layers above the kernels."""

import functools

import numpy
import torch

import codegen
from codegen.ops.attention_backward.reference import Gradients
from codegen.ops.conv2d.reference import conv2d
from codegen.ops.conv2d_filter_grad import calls as filter_gradient
from codegen.ops.conv_transpose2d.calls import transposed
from codegen.ops.gemm import reference as products
from codegen.ops.grouped_gemm.reference import grouped
from codegen.ops.grouped_weight_grad import calls as weight_gradient
from codegen.product.reference import Reference
from codegen.rehearsal import typical_device
from runtime import QuantizedWeight
from runtime.dtypes import DTYPES, dtype_name
from runtime.ops.attention.infer import window_of
from runtime.planning.dispatch import given_outputs
from runtime.planning.plan import call_of
from runtime.planning.planner import Planner
from runtime.planning.views import Layout, View

from . import reference


def library(kernels=None, plans=False):
    """It has what training takes. Its attention is neither packed nor paged.

    With `plans`, each call is also planned for an H100, and `launched` has the kernels that it would take.
    """
    kernels = kernels or codegen.jit()
    kernels.calls, kernels.launched = [], {} if plans else None
    kernels._call = functools.partial(_call, kernels)
    return kernels


def _call(kernels, op, name, options, arrays, operands, named, out, stream, sms):
    """The operation's own `infer` checks the call, and lays out its results."""
    kernels.calls.append(op.name)
    named = {**(operands or {}), **named}
    outs = {} if out is None else dict(zip(*given_outputs(op, out), strict=True)) if type(out) is dict else {"out": out}
    tensors = [*arrays, *named.values(), *outs.values()]
    layouts = [_layout(x) if torch.is_tensor(x) else None for x in tensors]
    if exact := op.name == "attention" and arrays[0].dtype == torch.float32:  # so that whole models can be compared
        layouts[:3] = [x._replace(dtype="bf16") for x in layouts[:3]]
    own = kernels._store.named(name)
    call = call_of(op, options, [*op.arrays, *named, *outs], layouts, len(tensors) - len(outs), name, own)
    checked = op.infer(call)
    call.check_outputs()
    if kernels.launched is not None:
        planner = Planner(kernels._store, typical_device("sm_90a"), 132, name, may_load=False)
        if chosen := op.choose(planner, checked):
            op.bind(planner, chosen)
        kernels.launched |= dict.fromkeys(x.kernel for x in planner.launches)
    tensors += [_allocated(x._replace(dtype="fp32") if exact else x) for x in call.outputs[len(outs) :]]

    def viewed(view):
        return tensors[view.slot].detach().as_strided(view.shape, view.strides)

    with numpy.errstate(all="ignore"):
        _OPERATIONS[op.name](checked, viewed, options, arrays, named)
    results = {x.name: tensors[x.slot] for x in call.outputs}
    if call.result_type:
        return call.result_type(*map(results.get, call.declared))
    return tuple(results.values()) if len(results) > 1 else results["out"]


def _to_numpy(x):
    return x.detach().double().numpy() if torch.is_tensor(x) else x


def _gemm(checked, viewed, options, arrays, named):
    b = _dequantized("b", options, arrays, named) if checked.quantized else viewed(checked.b)
    values = _operands(checked, viewed, named)
    for key in (key for key, kind in checked.formula.operands if kind == "element"):
        values[key] = numpy.atleast_2d(values[key])
    for x in checked.addends:
        values |= {x.a.name: _to_numpy(viewed(x.a)), x.b.name: _to_numpy(viewed(x.b)).mT}
    _store(products.gemm(_to_numpy(viewed(checked.a)), _to_numpy(b), checked.types, values), checked.outputs, viewed)


def _dequantized(name, options, arrays, named):
    parts = (named.get(f"{name}.{part}") for part in ("scales", "g_idx", "multipliers"))
    return QuantizedWeight(arrays[1], next(parts), next(parts), options.packing, next(parts)).dequantize()


def _operands(checked, viewed, named):
    return {key: _to_numpy(viewed(x) if isinstance(x, View) else named[key]) for key, x in checked.operands.items()}


def _store(expected, outputs, viewed):
    for key, view in outputs.views.items():
        result = torch.from_numpy(expected.expected(key).value.copy())
        viewed(view._replace(strides=tuple(x or 1 for x in view.strides))).copy_(result.reshape(view.shape))


def _convolution(checked, viewed, options, arrays, named):
    values = _operands(checked, viewed, named)
    for key, kind in checked.formula.plain_arrays:
        values[key] = values[key][{"row": (..., 0), "column": (0,) * (1 + len(checked.axes))}.get(kind, ...)]
    x, w = (_to_numpy(viewed(view)) for view in (checked.x, checked.w))
    convolve = transposed if "transpose" in checked.op else conv2d
    _store(convolve(x, w, checked.axes, checked.groups, checked.types, values), checked.outputs, viewed)


def _filter_gradient(checked, viewed, options, arrays, named):
    x, dy = (_to_numpy(viewed(view)) for view in (checked.x, checked.dy))
    sums = filter_gradient.sums(x, dy, checked.axes, checked.groups, checked.types.format)
    viewed(checked.out).copy_(torch.from_numpy(sums.value))


def _experts(checked, viewed, options, arrays, named):
    product, x, indices = checked.product, _to_numpy(arrays[0]), arrays[2].numpy()
    w = _to_numpy(_dequantized("w", options, arrays, named) if product.quantized else arrays[1])
    if product.routed:
        x = numpy.repeat(x, checked.picks, 0).reshape(product.rows, x.shape[-1])
    groups = indices.repeat(checked.repeats) if product.routed else (numpy.arange(len(x))[:, None] >= indices).sum(1)
    values, shape = _operands(product, viewed, named), (product.rows, product.shape[-1])
    for key, kind in (x for x in product.formula.plain_arrays if x[1] in ("row", "element")):
        whole = numpy.broadcast_to(values[key], product.shape if kind == "element" else product.shape[:-1])
        values[key] = whole.reshape(shape if kind == "element" else shape[0])
    groups = numpy.where((groups >= 0) & (groups < len(w)), groups, -1)
    _store(grouped(x, w.__getitem__, groups, shape, product.types, values), checked.outputs, viewed)


def _weight_gradient(checked, viewed, options, arrays, named):
    product = checked.product
    sums = weight_gradient.sums(*map(_to_numpy, arrays), product.types.format)
    expected = Reference(product.types, _operands(product, viewed, named), sums.value.shape, sums.value[:0])
    expected.add(sums, numpy.arange(sums.value.shape[1]))
    _store(expected, product.outputs, viewed)


def _layout(x):
    return Layout(tuple(x.shape), x.stride(), dtype_name(x.dtype), 0, x.data_ptr() % 16)


def _allocated(view):
    return torch.empty_strided(view.shape, view.strides, dtype=getattr(torch, DTYPES[view.dtype].array_name))


def _problem(checked, viewed, named):
    def read(x):
        return x and _to_numpy(viewed(x))

    options, lengths = checked.options, read(checked.sequences.get("kv_lengths"))
    dropout = checked.dropout and (options.dropout, int(named.get("seed", named.get("seed.drawn"))))
    mask = checked.mask and read(checked.mask.view)
    if checked.mask and checked.mask.by_indices:
        mask = (mask[..., None] == numpy.arange(checked.k.shape[2])).any(-2)
    return reference.Attention(
        *map(read, (checked.q, checked.k, checked.v)),
        checked.q.dtype,
        window_of(options.causal, options.window),
        options.scale,
        checked.formula,
        _operands(checked, viewed, named),
        lengths,
        read(checked.sinks),
        mask,
        dropout,
    )


def _attention(checked, viewed, options, arrays, named):
    problem = _problem(checked, viewed, named)
    for batch in range(len(problem.q)):
        for view, x in zip((checked.out, checked.lse), problem.expected(batch, slice(None), slice(None)), strict=True):
            if view:
                viewed(view)[batch] = torch.from_numpy(x.value)


def _attention_backward(checked, viewed, options, arrays, named):
    views, results = checked.gradients | checked.of_operands, (checked.forward.out, checked.forward.lse, checked.dlse)
    given = (x and _to_numpy(viewed(x)) for x in (checked.dout, *results))
    for name, at, x in Gradients(_problem(checked.forward, viewed, named), *given).expected(views):
        viewed(views[name])[at] = torch.from_numpy(x.value)


_OPERATIONS = {"gemm": _gemm, "attention": _attention, "attention_backward": _attention_backward}
_OPERATIONS |= {"conv2d": _convolution, "conv_transpose2d": _convolution, "conv2d_filter_grad": _filter_gradient}
_OPERATIONS |= {"conv3d": _convolution, "conv_transpose3d": _convolution, "conv3d_filter_grad": _filter_gradient}
_OPERATIONS |= {"grouped_gemm": _experts, "moe_gemm": _experts, "grouped_weight_grad": _weight_gradient}
