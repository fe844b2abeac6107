"""Joins a program's ports to a kernel's parameters. It adds those to the signature, and writes each port as C++."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass_codegen.runtime.dtypes import DTYPES
from cutlass_codegen.runtime.epilogue import MAIN, SCALARS, Epilogue, Node, Statement, contiguous_run, rotation_of
from cutlass_codegen.runtime.planning.views import ALIGNMENT
from cutlass_codegen.runtime.product import addends, ports, reductions
from cutlass_codegen.runtime.product.spec import INVARIANT_RUN, Types

from ..abi import Signature
from ..language import cpp
from ..language.ports import Port, ports_of
from ..render import CPP_TYPES
from ..targets.epilogue import period_to_keep
from ..targets.product import output_box

_PLAIN = ports.OperandStride, ports.OperandBatches
# The header in `epilogue/` that has each port, for those that not every kernel includes.
_HEADERS = {
    "addend": ("Addend<",),
    "column_totals": ("ColumnTotals<", "ColumnTerms<"),
    "gather": ("gather_",),
    "indices": ("Index{",),
    "lines": ("StoredByLines<",),
    "rotation": ("Rotation<",),
    "row_totals": ("RowTotals<", "BlockTotals<"),
    "scatter": ("scatter<",),
}


class Wiring(NamedTuple):
    """For a template."""

    headers: list[str]
    declarations: list[str]  # at the start of the kernel
    arguments: list[str]  # the main output's port, and then one for each of the function's parameters


@dataclass(frozen=True)
class Joining:
    """What the ports must know of their kernel."""

    types: Types
    columns: int  # of a strip
    stored_columns: int  # as a `Geometry` says
    add_map: Callable[[Signature, type, str, str], bool]  # an output's tensor map, if the skeleton has them
    lookahead: int
    keeps_periods: bool = False
    grouped: bool = False  # its strips start at any row
    side_by_side: bool = False  # its batches are a convolution's groups of channels
    invariant: bool = False

    def box_columns(self, dtype: str) -> int:
        return output_box(dtype, self.stored_columns).inner


def stored_type(dtype: str) -> str:
    return CPP_TYPES["fp32" if dtype == "int32" else dtype]


def add_main_output(signature: Signature, joining: Joining) -> None:
    if MAIN in joining.types.formula.outputs:
        mapped = joining.add_map(signature, ports.OutputMap, "", joining.types.out)
        signature.add(ports.Output, element=stored_type(joining.types.out), same_line=mapped)


def add_operands(signature: Signature, formula: Epilogue, dtypes: Mapping[str, str], *strides: type) -> None:
    for name, kind in formula.operands:
        if kind == "scalar":
            signature.add(ports.ScalarOperand, prefix=name)
        elif kind == "device_scalar":  # the kernel loads it into a variable of the usual name
            signature.add(ports.OperandData, prefix=name, element=CPP_TYPES[dtypes[name]], renamed=f"address_{name}")
        elif kind == "indexed":
            _add_indexed(signature, formula.indexed[name][0], ports.OperandData, CPP_TYPES[dtypes[name]])
        else:
            signature.add(ports.OperandData, *strides, prefix=name, element=CPP_TYPES[dtypes[name]])


def add_ports(signature: Signature, joining: Joining) -> None:
    """The parameters of all but the main output."""
    types, formula = joining.types, joining.types.formula
    for index, dtype in enumerate(types.addends):
        signature.add(addends.AddendRows, prefix=addends.prefix_of(index, 0), element=CPP_TYPES[dtype])
        for part in range(types.sums):
            signature.add(addends.AddendColumns, prefix=addends.prefix_of(index, part), element=CPP_TYPES[dtype])
    add_operands(signature, formula, dict(types.operands), *_PLAIN)
    for statement in formula.named_outputs:
        name, kind, element = statement.name, statement.kind, stored_type(types.dtype_of(statement.name))
        if kind == "element":
            mapped = joining.add_map(signature, ports.NamedOutputMap, name, types.dtype_of(name))
            signature.add(ports.Aligned, ports.OutputData, *_PLAIN, prefix=name, element=element, same_line=mapped)
        elif kind == "indexed":
            _add_indexed(signature, statement.target, ports.OutputData, element)
            signature.add(ports.Aligned, prefix=name, same_line=True)
        else:
            groups = [reductions.Totals] * (kind != "column") + [reductions.PartialResults] * (kind != "block")
            signature.add(*groups, prefix=name, element="float" if kind == "device_scalar" else element)
    kinds = {x.kind for x in formula.named_outputs}
    if kinds & {"row", "device_scalar"}:
        signature.add(reductions.RowSharers)
    if "column" in kinds:
        signature.add(reductions.ColumnStrides, reductions.Carrying)


def _add_indexed(signature: Signature, use: Node, data: type, element: str) -> None:
    signature.add(data, ports.OperandBatches, prefix=use.text, element=element)
    for axis in range(len(use.args)):
        signature.add(ports.IndexedAxis, prefix=ports.axis_prefix(use.text, axis), same_line=True)


def function_context(types: Types, program: Epilogue) -> dict[str, Any]:
    """What a template needs to write the function. `program` may call functions that `types` has replaced."""
    writer = cpp.Writer(program, dict(types.operands))
    dtypes = {name: types.dtype_of(name) for name in program.outputs}
    function = writer.function(dtypes, types.format.integer_sums, len(types.addends))
    return {"formula": program, "function": function, "expression": function.expression, "needed": writer.needed}


def program_context(signature: Signature, joining: Joining) -> dict[str, Any]:
    """With the ports too. `written_as` gives the same for another way to write the program."""

    def written_as(program: Epilogue, partials: object = None) -> dict[str, Any]:
        return function_context(joining.types, program) | {"ports": _Wirer(program, signature, joining).wiring()}

    return written_as(joining.types.formula) | {"written_as": written_as}


class _Wirer:
    def __init__(self, program: Epilogue, signature: Signature, joining: Joining) -> None:
        self._program, self._signature, self._joining, self._types = program, signature, joining, joining.types
        self._dtypes = dict(joining.types.operands)
        self._writer = cpp.Writer(program, self._dtypes)

    def wiring(self) -> Wiring:
        found = ports_of(self._program)
        main = self._stored(MAIN) if MAIN in self._program.outputs else "NotStored{}"
        arguments = [
            _in_pass(main, found.last_pass),
            *(
                self._addend(index, part)
                for index in range(len(self._types.addends))
                for part in range(self._types.sums)
            ),
            *(_in_pass(self._port(x), x.in_pass) for x in found.by_node.values()),
        ]
        declarations = self._declarations()
        text = " ".join(arguments)
        headers = [header for header, marks in _HEADERS.items() if any(mark in text for mark in marks)]
        return Wiring(headers, declarations, arguments)

    def _declarations(self) -> list[str]:
        program, lines = self._program, ["using namespace index_operators;"] * bool(self._program.indexed)
        in_indices = {x.text for uses in program.indexed.values() for use in uses for x in use.walk() if x.is_operand}
        for name, kind in program.operands:
            if kind == "device_scalar":
                exact = self._is_exact_scalar(name)
                value, load = ("int64_t", "load_scalar<int64_t>") if exact else ("float", "load_scalar")
                lines.append(f"const {value} x_{name} = {load}({self._args('OperandData', name)});")
            elif name in in_indices and kind == "group":
                place = self._args("OperandData", name), self._args("OperandBatches", name)
                lines.append(
                    f"const auto array_{name} = PerGroup<{CPP_TYPES[self._dtypes[name]]}>{{{', '.join(place)}}};"
                )
            elif name in in_indices and kind != "indexed":
                lines.append(f"const auto array_{name} = {self._plain(name, kind)};")
        for name, (use, *_) in program.indexed.items():
            written = name in program.outputs
            element = stored_type(self._types.dtype_of(name)) if written else f"const {CPP_TYPES[self._dtypes[name]]}"
            axes = (self._args("IndexedAxis", ports.axis_prefix(name, axis)) for axis in range(len(use.args)))
            fields = self._args("OutputData" if written else "OperandData", name), self._args("OperandBatches", name)
            lines.append(f"const IndexedArray<{element}, {len(use.args)}> array_{name}{{")
            lines.append(f"    {', '.join(fields)}, {{{', '.join(f'{{{axis}}}' for axis in axes)}}}}};")
        return lines

    def _is_exact_scalar(self, name: str) -> bool:
        return name in self._program.integers or self._writer.is_exact(Node("device_scalar", text=name))

    def _port(self, port: Port) -> str:
        node = port.node
        if port.is_output:
            return self._output(self._program.outputs[node.text])
        if rotation := rotation_of(node):
            return "Rotation</* width */ {}, /* period */ {}>{{}}".format(*rotation)
        if node.op == "term":
            return self._index(node)
        if node.op in SCALARS:
            return f"Scalar<{'int64_t' * self._is_exact_scalar(node.text)}>{{x_{node.text}}}"
        if node.op != "indexed":
            return self._plain(node.text, node.op)
        if not node.axes() >= {"m", "n"}:
            return f"gather_vector({self._index(node)})"
        if ports.reads_pairs(node) and not self._joining.side_by_side:  # where a group may start on an odd channel
            period = period_to_keep(node) * self._joining.keeps_periods
            options = f"0, /* period */ {period}" if period else f"/* lookahead */ {self._joining.lookahead}"
            return f"gather_pairs<{options}>({self._index(node)})"
        return f"gather_elements({self._index(node)})"

    def _plain(self, name: str, kind: str) -> str:
        element = CPP_TYPES[self._dtypes[name]]
        place = ", ".join(self._args(group.__name__, name) for group in (ports.OperandData, *_PLAIN))
        if kind == "element":
            lookahead, needed = max(self._joining.lookahead, 1), self._writer.needed(name)
            return f"PerElement<{element}, /* lookahead */ {lookahead}>{{{place}, {needed}}}"
        return f"{'PerRow' if kind == 'row' else 'PerColumn'}<{element}>{{{place}}}"

    def _index(self, node: Node) -> str:
        if (constant := node.whole_number()) is not None:
            return str(constant)
        if node.op == "term":
            step = self._signature.members("Sizes")["n"] * self._joining.side_by_side
            return {"m": "RowIndex{}", "n": f"ColumnIndex{{{step}}}", "e": "GroupIndex{}"}[node.text]
        if not node.args:
            return f"ConstantIndex{{x_{node.text}}}" if node.op == "device_scalar" else f"array_{node.text}"
        args = [*map(self._index, node.args)]
        if node.op == "indexed":
            return f"array_{node.text}({', '.join(args)})"
        if node.op == "neg":
            return f"(0 - ({args[0]}))"
        if all(x.whole_number() is not None for x in node.args):  # or C++ would compute it, in 32 bits
            args[0] = f"ConstantIndex{{{args[0]}}}"
        return cpp.applied(node, args, {}).replace(" // ", " / ")

    def _addend(self, index: int, part: int) -> str:
        rows = self._args("AddendRows", addends.prefix_of(index, 0))
        columns = self._args("AddendColumns", addends.prefix_of(index, part))
        options = f"{CPP_TYPES[self._types.addends[index]]}, /* lookahead */ {self._joining.lookahead}"
        return f"Addend<{options}>{{\n          {rows},\n          {columns}}}"

    def _output(self, statement: Statement) -> str:
        name, kind, dtype = statement.name, statement.kind, self._types.dtype_of(statement.name)
        if kind == "element":
            return self._stored(name)
        if kind == "indexed":
            vectors = contiguous_run(statement.target.args) * DTYPES[dtype].size >= ALIGNMENT
            options = f"/* columns */ {self._joining.box_columns(dtype)}, /* vectors */ {str(vectors).lower()}"
            return f"scatter<{options}>({self._index(statement.target)}, {self._args('Aligned', name)})"
        reducer, args = f"reducers::{statement.reduction.title()}", functools.partial(self._args, prefix=name)
        if kind == "block":
            return f"BlockTotals<{reducer}, {CPP_TYPES[dtype]}, {statement.block}>{{{{{args('Totals')}}}}}"
        if kind == "column":
            partials = f"{{{args('PartialResults')}, {self._args('ColumnStrides')}}}"
            if self._joining.grouped:
                return f"ColumnTerms<{reducer}>{{{partials}}}"
            return f"ColumnTotals<{reducer}>{{{partials}, {{{self._args('Carrying')}}}}}"
        run = INVARIANT_RUN if self._joining.invariant else self._joining.columns
        first = statement is next(x for x in self._program.statements if x.kind in ("row", "device_scalar"))
        options = f"{'float' if kind != 'row' else CPP_TYPES[dtype]}, /* run */ {run}"
        options += f", /* first */ {str(first).lower()}"
        options += ", /* partial */ true" * (kind != "row")
        fields = f"{{{args('Totals')}}}, {args('PartialResults')},\n          {{{self._args('RowSharers')}}}"
        return f"RowTotals<{reducer}, {options}>{{\n          {fields}}}"

    def _stored(self, name: str) -> str:
        dtype, prefix = self._types.dtype_of(name), name * (name != MAIN)
        groups = (
            ["Output", "OutputMap"]
            if name == MAIN
            else ["Aligned", "OutputData", "OperandStride", "OperandBatches", "NamedOutputMap"]
        )
        fields = ", ".join(self._args(group, prefix) for group in groups if self._signature.has(group, prefix))
        options = f"{stored_type(dtype)}, /* columns */ {self._joining.box_columns(dtype)}"
        if self._signature.has("Lines", ""):
            return f"StoredByLines<{options}>{{{{{{{fields}}}}}, {self._args('Lines')}}}"
        return f"Stored<{options}>{{{{{fields}}}}}"

    def _args(self, group: str, prefix: str = "") -> str:
        return str(self._signature.members(group, prefix))


def _in_pass(port: str, number: int) -> str:
    return f"in_pass<{number}>({port})" if number else port
