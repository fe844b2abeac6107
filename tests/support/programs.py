"""Epilogue programs: those of the docs, a kernel for each way to finish them, and random ones."""

import functools
import random

from codegen.errors import RuleError
from runtime.core.archs import HOPPER
from runtime.epilogue import ANY, ProgramError, parse

from .helpers import design

RESIDUAL = "h = acc + residual[m, n]; carried[m, n] = h; ss[m] = sum(h * h); h * gamma[n]"
ROPE = (
    "y = where(n < 5120, acc * c[pos[m], n % 128] + rotate_half(acc, 128) * s[pos[m], n % 128], acc);"
    " keys[slot[m], n - 4096] = y; values[slot[m], n - 5120] = y; y"
)
HEAD_NORM = "ss[m, n // 128] = sum(acc * acc); acc * rsqrt(ss[m, n // 128] / 128 + 1e-6) * g[n % 128]"
TO_FP8 = "y = silu(gate) * up; scale[m, n // 128] = max(abs(y) / 448); y / max(scale[m, n // 128], 1e-12)"
LOSS = "lse[m] = logsumexp(acc); picked[m] = sum(where(n == target[m], acc, 0))"
BATCH_NORM = "total[n] = sum(acc); squares[n] = sum(acc * acc); acc"

_EVERY_REDUCTION = (
    "a[m] = min(acc); b[n] = logsumexp(acc); c[()] = max(acc + r[m]); d[m, n // 4] = logsumexp(acc);"
    " f[()] = sum(acc); g[n] = min(acc); acc - d[m, n // 4]"
)
_ODD_INDICES = (
    "t[n, m] = acc + bias[m - n + 40] + shift[m // 3]; u[slot[m], n // 16, n % 16] = acc * table[code[m, n]];"
    " rotate_pairs(acc) * w[pos[m] - 2, n // 2] + rotate_half(acc, 12, period=16) + (m % 5 == 1)"
)
_INTERLEAVED = (
    "g = min(acc[2 * n] + bias[2 * n], 7); wide[m, n] = g; g * sigmoid(g) * (acc[2 * n + 1] + bias[2 * n + 1])"
)
_SHORT_ROPE = "y = acc * c[pos[m], n % 64] + rotate_half(acc, 64) * s[pos[m], n % 64]; keys[slot[m], n - 64] = y; y"
_FP8_OUT = {"a": "bf16", "out": "e4m3"}
_INT4 = {"a": "bf16", "b": "int4"}

# On either skeleton, with its default tile.
_BOTH = [
    {"epilogue": RESIDUAL},
    {"epilogue": ROPE, "operands": {"pos": "int64"}},
    {"epilogue": HEAD_NORM, "outputs": {"ss": "bf16"}},
    {"epilogue": TO_FP8, "dtype": _FP8_OUT},
    {"epilogue": LOSS, "operands": {"target": "int64"}},
    {"epilogue": _EVERY_REDUCTION},
    {"epilogue": _ODD_INDICES, "outputs": {"t": "fp32"}},
    {"epilogue": _INTERLEAVED, "outputs": {"wide": "fp32"}, "layout": {"b": "row"}},
    {"epilogue": _SHORT_ROPE, "dtype": _INT4},
    {"epilogue": HEAD_NORM, "dtype": "fp32"},
    {"epilogue": "q[m, n] = acc / 512; peak[m] = max(abs(acc)); acc", "dtype": "int8", "outputs": {"q": "int8"}},
    {"op": "conv2d", "epilogue": BATCH_NORM, "dtype": "fp16"},
    {"op": "conv2d", "epilogue": "ss[m] = sum(acc * g[n % 5]); top[m, n // 8] = max(acc); all[()] = sum(acc * n); acc"},
    {
        "op": "moe_gemm",
        "epilogue": "y = gate * up * s[e]; a[m] = sum(y); b[n] = max(y); c[()] = min(y); kept[m, n] = y",
    },
    {"op": "moe_gemm", "epilogue": "acc[2 * n] * (acc[2 * n + 1] + bias[e, 2 * n + 1])", "dtype": _INT4},
    {"op": "grouped_gemm", "epilogue": _SHORT_ROPE + "_ = y; top[m, n // 32] = max(y_); y_"},
]
_DEPTHWISE = {"op": "conv2d", "depthwise": True}
HOPPER_KERNELS = [
    *_BOTH,
    {"epilogue": RESIDUAL, "tile": "128x128x64", "pingpong": True, "outputs": {"carried": "fp32"}},
    {"epilogue": BATCH_NORM, "tile": "128x64x64", "pingpong": True, "cluster": "1x2"},
    {"epilogue": BATCH_NORM, "tile": "256x72x64", "cluster": "1x1", "schedule": "stream_k"},
    {"epilogue": TO_FP8, "dtype": {"a": "e4m3", "out": "e4m3"}},
    {"epilogue": ROPE, "dtype": _INT4, "tile": "16x256x128", "cluster": "1x1"},
    {
        "epilogue": "t[m, n // 40] = sum(acc[2 * n]); acc[2 * n + 1] - t[m, n // 40]",
        "tile": "128x160x64",
        "warps": "8x2",
    },
    {"op": "grouped_gemm", "epilogue": HEAD_NORM, "tile": "64x128x64", "warps": "4x2", "cluster": "2x1"},
    {**_DEPTHWISE, "epilogue": BATCH_NORM},
    {
        **_DEPTHWISE,
        "epilogue": "s[m, n // 24] = max(abs(acc)); r[m] = sum(acc); acc / s[m, n // 24]",
        "dtype": _FP8_OUT,
    },
]


@functools.cache
def designs(arch):
    """`arch` is Hopper's, or any other that has fp8."""
    kernels = HOPPER_KERNELS if arch == HOPPER else _BOTH
    return [design(f"program{index}", arch=arch, **keys) for index, keys in enumerate(kernels)]


_ARRAYS = (
    "x[n]",
    "r[m]",
    "c[m, n]",
    "t",
    "d[()]",
    "g[n % 24]",
    "h[(m + 1) // 2]",
    "tab[pos[m], n % 32]",
    "k[n - 3, m]",
)
_INTEGERS = ("(n < 21)", "(m % 3 == 1)", "(n == target[m])", "(n // 8 - m % 2)")
_FUNCTIONS = ("relu", "tanh", "abs", "silu", "erf", "sin", "cos", "softplus", "-")
_STORES = ("[slot[m], n - 8]", "[n, m]", "[m + 1, n // 16, n % 16]")


def random_program(draw):
    """`draw` is a `random.Random`. The values stay near 1, so that an error cannot hide behind a large bound."""
    sums = draw.choice([["acc"]] * 3 + [["gate", "up"], ["acc[2 * n]", "acc[2 * n + 1]"]])
    known = [*sums]

    def expression(depth):
        match draw.randrange(8) if depth else -1:
            case 0 | 1:
                return f"{draw.choice(_FUNCTIONS)}({expression(depth - 1)})"
            case 2 | 3 | 4:
                return f"({expression(depth - 1)} {draw.choice('+-*')} {expression(depth - 1)})"
            case 5:
                return f"where({draw.choice(_INTEGERS)}, {expression(depth - 1)}, max({expression(0)}, 0.5))"
            case 6:
                rest = draw.choice(["", ", 32", ", 4", ", 16, period=32", ", 6, period=8"])
                return f"rotate_{'half' if rest else 'pairs'}({expression(depth - 1)}{rest})"
        return draw.choice(draw.choice([known, known, _ARRAYS[:-1], (*_INTEGERS, "1.5", "2")]))

    lines = [f"v = {' - '.join(sums)} + {draw.choice(_ARRAYS)}"]
    for index in range(draw.randint(1, 4)):
        name, value = f"y{index}", f"{draw.choice(['v', *known])} + {expression(2)}"
        match draw.randrange(6):
            case 0:
                lines.append(f"{name} = {value}")
                known.append(name)
            case 1:
                lines.append(f"{name}{draw.choice(['[m, n]', '[m, n]', *_STORES])} = {value}")
            case kind:
                block = f"[m, n // {draw.choice([2, 4, 8, 16, 32])}]"
                target = name + (block if kind < 4 else draw.choice(["[m]", "[n]", "[()]"]))
                lines.append(f"{target} = {draw.choice(['sum', 'max', 'min', 'logsumexp'])}({value})")
                known += [target] * (kind < 4)
    lines += [f"v * {expression(2)}"] * (
        draw.random() < 0.8 or all(" = " in x and "[" not in x.split(" = ")[0] for x in lines)
    )
    return draw.choice(["\n", "; ", "  # note\r\n  "]).join(lines)


@functools.cache
def random_design(seed, arch):
    """The first that the rules accept, for an operation and a format that vary with the seed."""
    draw = random.Random(seed)
    op = ("gemm", "conv2d", "gemm", "moe_gemm", "gemm", "grouped_gemm")[seed % 6]
    dtype = "fp16" if op == "conv2d" else draw.choice(["bf16", "bf16", "fp32", _INT4, {"a": "e4m3", "out": "bf16"}])
    while True:
        try:
            source = random_program(draw)
            parse(source, ANY)
            return design(f"random{seed}", op, dtype, arch=arch, epilogue=source)
        except (ProgramError, RuleError):
            continue
