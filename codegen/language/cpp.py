"""An epilogue's tree as C++. Operands are prefixed with `x_`, so that no name of a user's meets one of ours."""

from collections.abc import Iterator

from cutlass_codegen.runtime.epilogue import COMPARISONS, FUNCTIONS, INDICES, PRECEDENCE, Epilogue, Node

_CALLS = {"/": "divide", "**": "pow"}


def expression(epilogue: Epilogue, sixteen_bit_output: bool) -> str:
    tree = epilogue.tree
    if sixteen_bit_output and tree.op == "gelu_tanh":
        return f"fn::gelu_tanh_16bit({_write(epilogue, tree.args[0])})"
    return _write(epilogue, tree)


def stored(text: str, out_dtype: str) -> str:
    """An int32 result travels as its bits."""
    return f"__int_as_float(__float2int_rn({text}))" if out_dtype == "int32" else text


def needed(epilogue: Epilogue, name: str) -> str:
    """The condition under which an [m, n] operand must be read."""

    def conditions(node: Node) -> Iterator[str]:
        if (scaled := epilogue.scale_of(node)) and scaled[1].text == name:
            yield f"{_write(epilogue, scaled[0])} != 0"
        elif node.op == "element" and node.text == name:
            yield "true"
        else:
            for arg in node.args:
                yield from conditions(arg)

    found = dict.fromkeys(conditions(epilogue.tree))
    return "true" if "true" in found else " || ".join(found)


def _write(epilogue: Epilogue, node: Node) -> str:
    if node.op == "number":
        return f"{float(node.text)!r}f" if float(node.text) > 1e-45 else "0.0f"
    if node.op == "term":
        return "fn::infinity()" if node.text == "inf" else node.text
    if node.op in INDICES:
        return f"x_{node.text}"
    if scaled := epilogue.scale_of(node):
        return f"fn::scaled({_write(epilogue, scaled[0])}, x_{scaled[1].text})"
    args = [_write(epilogue, arg) for arg in node.args]
    if node.op in FUNCTIONS or node.op in _CALLS:
        return f"fn::{_CALLS.get(node.op, node.op)}({', '.join(args)})"
    if node.op not in PRECEDENCE:
        return f"own_{node.op}({', '.join(args)})"
    args = [f"({arg})" if wrap else arg for arg, wrap in zip(args, node.brackets(), strict=True)]
    if node.op == "neg":
        return "-" + args[0]
    text = f" {node.op} ".join(args)
    return f"float({text})" if node.op in COMPARISONS else text
