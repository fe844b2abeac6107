"""The pass: puts our calls in the place of each layer and of what follows it."""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from cutlass_codegen.runtime import Error
from cutlass_codegen.runtime.core.errors import log

from .activations import with_activations
from .kernels import Kernels, LeftError, check_sizes
from .layers import FLOATS, Layer, aten, convolution_gradients, layer_of
from .layouts import pin_layouts
from .moments import split_variances
from .regions import Region
from .values import VIEWS, Operand, Value, leaving, operands_of, output_of


def fuse(module: Any, kernels: Kernels) -> None:
    graph, taken, left = module.graph, 0, collections.Counter[str]()
    pin_layouts(graph)
    for node in [*graph.nodes]:
        try:
            taken += not node._erased and _take(node, kernels)
        except (LeftError, Error) as reason:
            left[f"{node.target}: {str(reason).partition('. ')[0].rstrip('.')}"] += 1
    graph.lint()
    module.recompile()
    log.info(
        "torch.compile runs %d of a graph's %d products and convolutions on our kernels.", taken, taken + left.total()
    )
    for why, count in left.items():
        log.warning("%d left to Inductor, of %s.", count, why)
    kernels.prepare(kernels.plans(graph.nodes))


def _take(node: Node, kernels: Kernels) -> bool:
    is_gradient = node.target is aten.convolution_backward.default
    if not (is_gradient or (layer := layer_of(node))):
        return False
    arrays = [x.meta["val"] for x in (node.args[:3] if is_gradient or not layer else layer.arrays)]
    kernels.device_of(arrays[0])
    check_sizes(arrays)
    if arrays[0].dtype not in FLOATS:
        raise LeftError(f"it is in {arrays[0].dtype}")
    if is_gradient or not layer:
        found = _insert(node, kernels, convolution_gradients(node, kernels.wrapped), node.args[:3], may_repack=True)
        _replace({x: found[x.args[1]] for x in node.users if x.target is operator.getitem}, [node, *node.users])
        return True
    if node.target is aten.convolution.default:
        split_variances(node)
    *ambitious, last = Region(node, layer).cuts()
    for values in ambitious:
        try:
            _take_region(node, layer, values, kernels)
        except Error:  # no kernel has this epilogue, and one may have a shorter
            continue
        return True
    _take_region(node, layer, last, kernels)
    return True


def _take_region(start: Node, layer: Layer, values: dict[Node, Value], kernels: Kernels) -> None:
    operands, results = operands_of(values), leaving(values)
    keys = {x: output_of(x, values) for x in results if not values[x].reduced}
    stored = {key: f"out{index or ''}" for index, key in enumerate(dict.fromkeys(keys.values()))}
    reductions = [x for x in results if values[x].reduced]
    statements = [x.statement for x in values.values() if x.statement]
    statements += [f"{name}[m, n] = {key.local}" for key, name in stored.items() if name != "out"]
    statements += [key.local for key, name in stored.items() if name == "out"]
    program = with_activations("; ".join(statements))
    dtypes = {name: key.dtype for key, name in stored.items()} | {
        values[x].name: x.meta["val"].dtype for x in reductions
    }

    def run(*tensors: Any) -> tuple[Any, ...]:
        own, rows = tensors[: len(layer.arrays)], layer.rows(*tensors[:2])
        arrays = {x.name: _fitted(x, tensor, rows) for x, tensor in zip(operands, tensors[len(own) :], strict=True)}
        found = layer.run(kernels.wrapped, *own, epilogue=program, out_dtype=dtypes, operands=arrays)
        found = {"out": found} if isinstance(found, torch.Tensor) else found._asdict()
        shapes = ([y if isinstance(y, int) else -1 for y in x.meta["val"].shape] for x in reductions)
        totals = (found[values[x].name].reshape(shape) for x, shape in zip(reductions, shapes, strict=True))
        return (*(found[name].movedim(-1, layer.channels) for name in stored.values()), *totals)

    found = _insert(start, kernels, run, [*layer.arrays, *(x.node for x in operands)], layer.may_repack)
    new = dict(zip(reductions, found[len(stored) :], strict=True))
    with start.graph.inserting_before(start):
        for node, key in keys.items():
            new[node] = found[[*stored].index(key)]
            for view in values[node].views:
                new[node] = start.graph.call_function(view.target, (new[node], *view.args[1:]))
                new[node].meta["val"] = view.meta["val"]
    _replace(new, [*values])


def _fitted(operand: Operand, tensor: Any, rows: Sequence[Any]) -> Any:
    """With the axes of our call's result, whose `m` runs over `rows`."""
    if operand.half is not None:
        tensor = tensor.chunk(2, operand.channels)[operand.half]
    if operand.kind in ("()", "n"):
        return tensor.reshape(-1 if operand.kind == "n" else ())
    tensor = tensor[(None,) * (-operand.channels - tensor.ndim)].movedim(operand.channels, -1)
    return tensor.reshape(rows) if operand.kind == "m" else tensor.reshape(*rows, tensor.shape[-1]).contiguous()


def _insert(
    place: Node, kernels: Kernels, run: Callable[..., Any], inputs: Sequence[Node], may_repack: bool
) -> list[Any]:
    """Traces `run` into the graph, and returns the nodes of its results. If it raises, the graph is as it was."""
    tensors = [x.meta["val"] for x in inputs]
    with tensors[0].fake_mode, torch.no_grad():
        tensors = [x.detach() for x in tensors]  # or one that is given twice would be taken for one input
        part = make_fx(lambda *arrays: run(*arrays), torch._inductor.decomposition.select_decomp_table())(
            *tensors
        ).graph
    part.eliminate_dead_code()
    copied = [name for plan in kernels.plans(part.nodes) for name in plan.repacks]
    if copied and not may_repack:
        raise LeftError(f"we would have to copy {copied[0]}, whose layout or alignment no kernel takes")
    with place.graph.inserting_before(place):
        return [*place.graph.graph_copy(part, dict(zip(part.find_nodes(op="placeholder"), inputs, strict=True)))]


def _replace(new: dict[Node, Node], old: Sequence[Node]) -> None:
    graph = old[0].graph
    for node, other in new.items():
        if other.target in VIEWS:  # a copy of one, which may have had another type
            other.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(other, lambda user: user not in old)
    for node in reversed(old):
        graph.erase_node(node)
    stable_topological_sort(graph)  # an operand may have come after the layer
