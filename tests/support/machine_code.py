"""Reads a kernel's machine code for what ptxas does not report."""

import re

_INSTRUCTION = re.compile(r"\*/\s+(@!?U?P\d+\s+)?([A-Z][\w.]+)\s*(.*?);")


def _registers(operand, count):
    match = re.fullmatch(r"R(\d+)", operand.strip())
    return set(range(int(match[1]), int(match[1]) + count)) if match else set()


def overwritten_operands(code):
    """The instructions that write a register which an earlier wgmma may still be reading."""
    found, batches, started = [], [], set()
    for condition, name, text in _INSTRUCTION.findall(code):
        first, *others = text.split(",")
        if "GMMA" in name:
            started |= _registers(others[0], 4)
            if "gsb" in text:
                batches, started = [*batches, started], set()
        elif name.startswith("WARPGROUP.DEPBAR"):
            batches = batches[max(len(batches) - int(others[0], 16), 0) :]
        elif name in ("BRA", "EXIT") and not condition and not others:  # what follows is reached from elsewhere
            batches, started = [], set()
        elif not name.startswith(("ST", "BAR")):
            count = 4 if ".128" in name else 2 if ".64" in name or ".WIDE" in name else 1
            if _registers(others[0] if name.startswith("SHFL") else first, count) & started.union(*batches):
                found.append(f"{name} {text}")
    return found
