"""Checks a mixture-of-experts layer, and makes it two products."""

import dataclasses
from typing import Any, NamedTuple

from ...core.errors import ArgumentError, ArgumentTypeError
from ...dtypes import FLOATS, PEAKS
from ...epilogue import INTERLEAVED, MAIN, Epilogue, Node, Statement
from ...formats import SCALED_DEPTH
from ...planning.call import Call, Operands, parse_formula, read_formula
from ...planning.views import View, dense_strides
from ...quantized.layout import Layout
from ...scaled import scales_shape
from ..grouped_gemm.infer import GROUPED, Product, check_indices, check_operands, infer_product
from ..grouped_gemm.infer import Options as ProductOptions
from ..moe_gemm import picks_of

BLOCK = (1, SCALED_DEPTH)  # of the activations that a scaled weight is given
# The names that the layer adds to the activation's program.
HIDDEN, HIDDEN_SCALE, ROUTING_WEIGHT = "hidden", "hidden_scale", "routing_weight"


class Options(NamedTuple):
    activation: str | None
    output: str | None
    weigh: str | None
    precision: str | None
    in_packing: Layout | None  # of a quantized w_in
    out_packing: Layout | None
    x_block: tuple[int, ...] | None  # of a scaled x
    in_block: tuple[int, ...] | None
    out_block: tuple[int, ...] | None


class Checked(NamedTuple):
    x: View
    experts: View
    weights: View
    out: View
    picks: int  # the experts of a token
    first: Product
    second: Product
    weighs_input: bool


def infer(call: Call[Options]) -> Checked:
    options, x, weights = call.options, call.arrays["x"], call.arrays["weights"]
    experts, weighs_input = check_indices(call.arrays["experts"]), options.weigh == "input"
    if len(x.shape) != 2:
        raise ArgumentError(f"x has shape {list(x.shape)}, and must be [T, d].")
    if weights.dtype not in FLOATS or not (x.dtype in FLOATS or options.x_block):
        raise ArgumentTypeError(
            f"x is {x.dtype} and weights is {weights.dtype}; each must be fp16, bf16 or fp32, or x a Scaled."
        )
    if weights.shape != experts.shape:
        raise ArgumentError(f"weights has shape {list(weights.shape)}, and experts has {list(experts.shape)}.")
    _check_weigh(options.weigh)
    picks, given = picks_of(x, experts), call.given(MAIN)
    dtype = x.dtype if x.dtype in FLOATS else given.dtype if given and given.dtype in FLOATS else "bf16"
    rows, (activation, before), (output, after) = x.shape[0] * picks, *_formulas(call)
    hidden_dtype = _narrow_type(call, "w_out") if options.out_block else dtype

    if weighs_input:
        before[ROUTING_WEIGHT] = weights.reshaped((rows,), (1,))  # `bind` has its true stride
    source = _extended(activation, weighs_input, hidden_dtype if options.out_block else None)
    arrays, block = {"x": x}, options.x_block
    if options.in_block and not block:
        arrays, block = scaled_rows("x", x.shape, _narrow_type(call, "w_in")), BLOCK
    keys = ProductOptions(source, hidden_dtype, options.precision, options.in_packing, block, options.in_block)
    first = infer_product(_with(call, arrays, before), keys, arrays["x"], "w_in", (rows,), routed=True)

    shape, wanted = (options.out_packing or call.arrays["w_out"]).shape, (first.w.shape[0], first.shape[1])
    if len(shape) != 3 or shape[:2] != wanted:
        raise ArgumentError(f"w_out has shape {list(shape)}, and must be [{wanted[0]}, {wanted[1]}, d].")
    name, block = "the hidden rows", BLOCK if options.out_block else None
    arrays = scaled_rows(name, first.shape, hidden_dtype)
    arrays = arrays if block else {name: arrays[name]}
    keys = ProductOptions(output.text, dtype, options.precision, options.out_packing, block, options.out_block)
    second = infer_product(_with(call, arrays, after), keys, arrays[name], "w_out", (rows,), routed=True)
    for product, which in ((first, "activation"), (second, "output")):
        if any(product.shape[-1] % period for _, period in product.formula.rotations):
            raise ArgumentError(f"the {product.shape[-1]} columns are not whole periods of the {which}'s rotation.")
        check_operands(product)
    out = call.output((x.shape[0], second.shape[1]), dtype)
    return Checked(x, experts, weights, out, picks, first, second, weighs_input)


def weighed_epilogues(activation: str | None, output: str | None, weigh: str | None) -> tuple[str, str]:
    """For the layer as two calls of `moe_gemm`, one of which applies each row's `ROUTING_WEIGHT`."""
    _check_weigh(weigh)
    first, second = (
        _without_rows(parse_formula(GROUPED._replace(name=which), source), which)
        for which, source in (("activation", activation), ("output", output))
    )
    if ROUTING_WEIGHT in {*dict(first.operands), *dict(second.operands), *second.locals}:
        raise ArgumentError(f"this layer adds '{ROUTING_WEIGHT}' to an epilogue, so yours needs another name.")
    if weigh == "input":
        return _extended(first, True, None), second.text
    *before, last = second.statements
    return first.text, "; ".join([*map(str, before), f"({last}) * {ROUTING_WEIGHT}[m]"])


def scaled_rows(name: str, shape: tuple[int, ...], dtype: str) -> dict[str, View]:
    """Stand-ins for scratch, as a call would have a `Scaled` of this name."""
    parts = (name, shape, dtype), (f"{name}.scales", scales_shape(shape, BLOCK), "fp32")
    return {key: View.scratch(key, sizes, dense_strides(sizes), own) for key, sizes, own in parts}


def _narrow_type(call: Call[Options], weight: str) -> str:
    return "int8" if call.arrays[weight].dtype == "int8" else "e4m3"


def _with(call: Call[Options], arrays: dict[str, View], operands: Operands) -> Call[Any]:
    return dataclasses.replace(call, arrays=call.arrays | arrays, operands=operands, outputs=[])


def _formulas(call: Call[Options]) -> list[tuple[Epilogue, Operands]]:
    """The activation and the output, each with its operands. The activation is blamed for any that neither has."""
    found, own = [], dict(parse_formula(GROUPED._replace(name="output"), call.options.output).operands)
    for which in ("activation", "output"):
        dialect, source = GROUPED._replace(name=which), getattr(call.options, which)
        used = dict(parse_formula(dialect, source).operands)
        operands = {x: y for x, y in call.operands.items() if x in used or (which == "activation" and x not in own)}
        formula = read_formula(dialect, source, operands)
        found.append((_without_rows(formula, which), operands))
    return found


def _without_rows(formula: Epilogue, which: str) -> Epilogue:
    for name, kind in formula.operands:
        if kind in ("row", "element"):
            raise ArgumentError(f"the {which} cannot index {name} by m, because its rows are in no fixed order.")
    if formula.named_outputs or formula.knows_its_rows:
        raise ArgumentError(
            f"the {which} can have no named outputs and cannot use m, because its rows are in no fixed order."
            " Use moe_gemm for that product."
        )
    return formula


def _check_weigh(weigh: str | None) -> None:
    if weigh not in (None, "output", "input"):
        raise ArgumentError(f"weigh is {weigh!r}, and must be 'output' or 'input'.")


def _extended(activation: Epilogue, weighs: bool, narrow_type: str | None) -> str:
    """With each sum times its row's weight, and then with its result scaled into an 8-bit type."""

    def weighed(node: Node) -> Node:
        is_sum = node.op == "term" and node.text in ("acc", "gate", "up", *INTERLEAVED)
        return Node("*", (node, Node("row", text=ROUTING_WEIGHT))) if is_sum and weighs else node

    added = {ROUTING_WEIGHT} if weighs else set()
    added |= {HIDDEN, HIDDEN_SCALE} if narrow_type else set()
    if taken := added & {*activation.locals, *dict(activation.operands)}:
        raise ArgumentError(f"this layer adds '{min(taken)}' to the activation, so yours needs another name.")
    statements = [Statement(x.target, x.value.rebuilt(weighed)) for x in activation.statements]
    if not narrow_type:
        return "; ".join(map(str, statements))
    scale = f"{HIDDEN_SCALE}[m, n // {SCALED_DEPTH}]"
    ending = f"{scale} = max(abs({HIDDEN}) / {PEAKS[narrow_type]}); {HIDDEN} / max({scale}, 1e-30)"
    return "; ".join([*map(str, statements[:-1]), f"{HIDDEN} = {statements[-1]}", ending])
