"""What an epilogue costs a thread in registers. These are estimates, which the test matrix holds against ptxas."""

from collections.abc import Mapping

from cutlass_codegen.runtime.dtypes import ALL_DTYPES
from cutlass_codegen.runtime.epilogue import Epilogue, Node, period_along_n, rotation_of
from cutlass_codegen.runtime.integers import ceil_div
from cutlass_codegen.runtime.product.ports import reads_pairs
from cutlass_codegen.runtime.product.spec import Strip

from ..language.ports import ports_of

ADDEND_TURN_REGISTERS = 24  # which are needed only once the mainloop has ended


def port_registers(
    program: Epilogue, operands: Mapping[str, str], strip: Strip, keeps_periods: bool
) -> tuple[int, int]:
    """Those that its ports need, and those of one more fragment of the operands that can be loaded ahead."""
    found, rows, across = ports_of(program), 2 * strip.slices, ceil_div(strip.columns, 32)
    outputs = {"element": 4, "indexed": rows + 2, "row": 6, "device_scalar": 6, "block": 6, "column": across + 10}
    registers = fragment = kept = 0
    for node, _, in_pass, is_output in found.by_node.values():
        size = ALL_DTYPES[operands.get(node.text, "fp32")].size
        words = ceil_div(size, 4)
        if is_output:
            registers += outputs[node.op]
        elif rotation_of(node):
            kept += 1
        elif node.op == "term":
            registers += rows if node.text == "m" else 1
        elif keeps_periods and period_to_keep(node):
            continue
        elif node.axes() >= {"m", "n"}:
            kept += in_pass < found.last_pass
            ahead = node.op == "element" or reads_pairs(node)
            registers += 6 * rows if node.op == "element" else 3 * rows if ahead else 2 * rows + 16
            fragment += size * ahead  # it takes as many registers as an element has bytes
        elif "n" in node.axes():
            registers += across * words + 2
        else:
            registers += {"scalar": 0, "device_scalar": words, "group": 3}.get(node.op, rows * words)
    # What one pass leaves for the next takes the place of the sums, as far as they go.
    registers += max(kept - program.sums, 0) * program.columns // 2
    return registers + 2 * fragment + kept_registers(program, operands, strip) * keeps_periods, fragment


def addend_registers(ports: int, strip: Strip) -> int:
    """Each holds its A, two fragments of its B and a batch of its sums. They take turns at the rest of K."""
    batch = min(strip.columns // 8, 4)
    return ports * (4 * min(strip.slices, 4) + 4 + 4 * batch) + ADDEND_TURN_REGISTERS * bool(ports)


def kept_registers(program: Epilogue, operands: Mapping[str, str], strip: Strip) -> int:
    """Those that hold one period of each operand that has one."""
    periods = (
        (node.text, period_to_keep(node)) for node, port in ports_of(program).by_node.items() if not port.is_output
    )
    return sum(ALL_DTYPES[operands[name]].size * strip.slices * min(x, strip.columns) // 8 for name, x in periods if x)


def period_to_keep(node: Node) -> int:
    """The columns after which an operand that is read in pairs repeats, if those are whole fragments. Otherwise 0."""
    period = period_along_n(node) if node.op == "indexed" and reads_pairs(node) else 0
    return period * (period % 8 == 0)
