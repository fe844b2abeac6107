"""What to write in place of the parts of Python that the language does not have."""

import ast

_LOGIC = (
    "A comparison gives 1 or 0, so write (a > 0) * (b > 0) for both, max(a > 0, b > 0) for either,"
    " and 1 - (a > 0) for the opposite."
)
_WORDS: dict[type, str] = {ast.And: "and", ast.Or: "or", ast.Not: "not"}
FOR_CHARACTER = {
    "^": "A power is written x ** 2.",
    "@": "The kernel has already made the product, and the expression sees one element of it.",
    ":": "There are no blocks, loops or slices. To choose, write where(condition, a, b).",
    "?": "To choose, write where(condition, a, b).",
    **dict.fromkeys("&|~", _LOGIC),
}


def for_expression(node: ast.expr) -> str:
    match node:
        case ast.IfExp():
            return "there is no 'if'. Write where(condition, a, b)."
        case ast.BoolOp(op=op) | ast.UnaryOp(op=op) if type(op) in _WORDS:
            return f"there is no '{_WORDS[type(op)]}'. {_LOGIC}"
        case ast.BinOp(op=ast.LShift() | ast.RShift()):
            return "there are no shifts. Multiply or divide by a power of 2."
        case ast.BinOp(op=ast.FloorDiv()):
            return "only an epilogue has //. Here, write floor(a / b)."
        case ast.Compare(ops=[_, _, *_]):
            return "there are only single comparisons. For a < x < b, write (a < x) * (x < b)."
        case ast.Compare():
            return "the comparisons are <, <=, >, >=, == and !=."
        case ast.Attribute() | ast.Call(func=ast.Attribute()):
            return "there are no modules or methods. Call a function by its name alone, as in tanh(x)."
        case ast.Call(keywords=[_, *_]):
            return "a function's arguments have no names. Give them in order, as in clamp(x, 0, 6)."
        case ast.Constant(value=bool()):
            return "there is no True or False. Write 1 or 0."
        case ast.Subscript():
            return "only an operand's name takes an index, and all its axes go in one pair of brackets: x[m, n]."
        case ast.ListComp() | ast.GeneratorExp():
            return "there are no loops. The expression is computed for every element."
    return "an expression may hold only numbers, names, + - * / **, comparisons, and calls of functions."


def for_statement(node: ast.stmt, has_programs: bool) -> str:
    match node:
        case ast.Return():
            return "there is no 'return'. The last expression is the result."
        case ast.AugAssign() if has_programs:
            return "a name is assigned once. Give the new value a new name, or reduce with y[m] = sum(x)."
    if has_programs:
        return "expected an expression, `name = expression` or `name[index] = expression`."
    return "expected an expression. Only an epilogue has statements."
