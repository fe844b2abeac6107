"""The kernel test matrix: a list of specs in which every legal pair of values occurs together."""

import functools
import itertools
import random

from codegen.errors import RuleError
from runtime.core.archs import HOPPER

from .helpers import design

# Each value is some keys of the config. An operation adds its own table.
FACTORS = {
    "gemm": {
        "dtype": [{"dtype": "bf16"}, {"dtype": "fp16"}, {"dtype": {"a": "bf16", "b": "bf16", "out": "fp32"}}],
        "layout": [{"layout": {"a": a, "b": b}} for a in ("row", "col") for b in ("row", "col")],
        "tile": [{"tile": tile} for tile in ("128x256x64", "128x128x128", "192x96x32", "64x208x64")],
        "warps": [{"warps": "8x1"}, {"warps": "4x1", "pingpong": True}, {"warps": "4x2"}, {"warps": "12x1"}],
        "cluster": [{"cluster": cluster} for cluster in ("1x1", "2x1", "1x2", "2x2")],
        "schedule": [{"schedule": schedule} for schedule in ("data_parallel", "stream_k", "auto")],
        "epilogue": [
            {},
            {"epilogue": "gelu(acc * scale[m] + bias[n])", "operands": {"bias": "fp32"}},
            {"epilogue": "alpha * acc + beta[()] * c[m, n]"},
            {"epilogue": "silu(gate + bg[n]) * (up + bu[n])"},
        ],
    },
    "attention": {
        "dtype": [{"dtype": "bf16"}, {"dtype": "fp16"}],
        "heads": [{"head_dim": 64}, {"head_dim": 128, "head_dim_v": 88}],
        "layout": [{"layout": {"v": "row"}}, {"layout": {"v": "col"}}],
        "tile": [{"tile": "128x96", "warps": "8x1"}, {"tile": "192x32", "warps": "12x1"}, {"tile": "64x128"}],
        "score": [
            {},
            {"score": "cap * tanh(s / cap) + slope[h] * (j - i)", "operands": {"slope": "fp32"}},
            {"score": "where(keep[b, j], s + bias[h, i, j], -inf)", "operands": {"keep": "bool"}},
        ],
    },
    "conv2d": {
        "dtype": [{"dtype": "fp16"}, {"dtype": {"a": "bf16", "b": "bf16", "out": "fp32"}}],
        "tile": [{"tile": "128x192x64"}, {"tile": "192x64x64"}, {"tile": "64x96x64", "pingpong": True}],
        "cluster": [{"cluster": cluster} for cluster in ("1x1", "2x2")],
        "epilogue": [{"epilogue": "relu(acc + bias[n] + c[m, n]) * r[m]"}, {"epilogue": "sigmoid(gate) * up"}],
    },
    "moe_gemm": {
        "dtype": [{"dtype": "bf16", "tile": "128x192x64"}, {"dtype": "fp32", "tile": "32x128x32"}],
        "layout": [{"layout": {"b": "row"}}, {"layout": {"b": "col"}, "cluster": "2x2"}],
        "epilogue": [{"epilogue": "acc * r[m] + c[m, n]"}, {"epilogue": "silu(gate * s[e]) * (up + bias[e, n])"}],
    },
}

# The portable kernels' are in the least shared memory of any architecture.
FACTORS |= {
    "portable gemm": {
        **{key: FACTORS["gemm"][key] for key in ("dtype", "layout", "schedule", "epilogue")},
        "tile": [{"tile": tile} for tile in ("128x128x32", "64x256x64", "256x64x32")],
        "warps": [{"warps": warps} for warps in ("2x2", "1x8", "4x2")],
    },
    "portable attention": {
        **{key: FACTORS["attention"][key] for key in ("dtype", "heads", "layout", "score")},
        "tile": [{"tile": "128x96", "warps": "8x1"}, {"tile": "64x48", "stages": 3}, {"tile": "32x64", "warps": "1x1"}],
    },
    "portable conv2d": {
        "dtype": [*FACTORS["conv2d"]["dtype"], {"dtype": "fp32", "precision": "tf32"}],
        "tile": [{"tile": "128x64x32"}, {"tile": "64x128x32", "warps": "2x4", "stages": 2}],
        "epilogue": FACTORS["conv2d"]["epilogue"],
    },
    "portable moe_gemm": {
        "dtype": [{"dtype": "bf16", "tile": "128x128x64", "warps": "4x2"}, {"dtype": "fp32", "tile": "32x128x32"}],
        "layout": [{"layout": {"b": "row"}}, {"layout": {"b": "col"}}],
        "epilogue": FACTORS["moe_gemm"]["epilogue"],
    },
}

BLOCKS = {"dtype": "e4m3", "scales": {"a": [1, 128], "b": [128, 128]}}
W4A8 = {"dtype": {"a": "e4m3", "b": "int4"}, "scales": {"a": "row"}}
THIN = {"dtype": {"a": "bf16", "b": "int4"}, "cluster": "1x1"}
BY_COLUMN = {"a": [1, 128], "b": [128, 1]}

# What no pair of those values reaches.
BACKWARD = [
    {"op": "attention_backward", **keys}
    for keys in (
        {"head_dim": 128},
        {"head_dim": 64, "causal": True, "dropout": True},
        {"head_dim": 192, "head_dim_v": 128, "mask": True},
        {"head_dim": 256, "dtype": "fp16"},
        {"head_dim": 24, "head_dim_v": 96, "tile": "64x64", "score": "cap * tanh(s / cap)"},
        {"head_dim": 72, "head_dim_v": 40, "score": "s + w[h] * (j - i) + c[b, h, i, j]", "gradients": ["w", "c"]},
    )
]
BACKWARD += [
    {"op": "conv_transpose2d", "epilogue": "kept[m, n] = acc; relu(acc + bias[n] + c[m, n]) * r[m]"},
    {"op": "conv2d_filter_grad"},
    {"op": "conv3d", "epilogue": "relu(acc + bias[n])"},
    {"op": "conv3d_filter_grad"},
    {"op": "conv2d_filter_grad", "dtype": {"a": "fp16", "out": "fp32"}, "tile": "64x64x64"},
    {"op": "grouped_weight_grad"},
    {"op": "grouped_weight_grad", "dtype": "fp16", "tile": "64x128x32", "epilogue": "t * acc + c[m, n]"},
]
CORNERS = [
    {"tile": "64x8x16", "stages": 2, "cluster": "4x1", "layout": {"b": "row"}, "raster": "along_n"},
    {"tile": "128x200x48", "cluster": "2x1", "raster": "along_m"},
    {"tile": "256x128x64", "cluster": "1x4", "epilogue": "relu(acc + r[m]) * c[m, n] + d[m, n]"},
    {"tile": "128x96x64", "warps": "8x1", "pingpong": True, "epilogue": "gelu_tanh(acc + bias[n])"},
    {"tile": "128x192x64", "pingpong": True},
    {"tile": "64x24x128", "cluster": "3x2", "schedule": "split_k", "splits": 5},
    {"op": "attention", "head_dim": 128},
    {"op": "attention", "head_dim": 256, "causal": True},
    {"op": "attention", "head_dim": 24, "tile": "256x48", "warps": "8x1", "stages": 5},
    {"op": "conv2d", "tile": "256x32x64", "cluster": "1x3", "schedule": "data_parallel"},
    {"tile": "144x128x64", "warps": "1x8", "cluster": "1x2", "epilogue": "gelu(acc + bias[n]) + c[m, n]"},
    {"tile": "16x128x128", "warps": "1x4", "layout": {"b": "row"}, "epilogue": "silu(gate) * up"},
    {"dtype": {"a": "e4m3", "b": "e5m2"}, "precision": "fast", "tile": "48x192x128", "warps": "1x12", "cluster_k": 2},
    {"op": "moe_gemm", "tile": "32x128x64", "warps": "1x8"},
    {"tile": "64x32x128", "cluster_k": 8},
    {"tile": "128x128x64", "cluster": "2x2", "cluster_k": 2, "epilogue": "silu(gate + bg[n]) * up + c[m, n]"},
    {"dtype": "int8", "tile": "192x96x128", "cluster": "1x2", "cluster_k": 3, "schedule": "stream_k"},
    {"dtype": "fp32", "tile": "32x128x32", "cluster_k": 4},
    {"op": "conv2d", "pointwise": True, "tile": "128x48x128", "cluster_k": 2, "epilogue": "relu(acc + bias[n])"},
    {"dtype": "fp32"},
    {"dtype": {"a": "e4m3", "b": "e5m2", "out": "e4m3"}, "epilogue": "acc * sa[m] * sb[n]"},
    {"dtype": "int8"},
    {"op": "conv2d", "dtype": "fp32", "precision": "tf32"},
    {"op": "grouped_gemm", "dtype": "e4m3", "precision": "fast", "pingpong": True},
    {"op": "moe_gemm", "dtype": {"a": "e4m3", "b": "e5m2"}, "layout": {"b": "row"}, "epilogue": "gate * s[e] * up"},
    {"dtype": "int8", "layout": {"b": "row"}, "tile": "48x256x128"},
    {"dtype": "e4m3", "tile": "256x128x128", "cluster": "1x2"},
    {"dtype": {"a": "bf16", "b": "int4"}, "tile": "16x128x128", "cluster": "1x1"},
    {"dtype": {"a": "fp16", "b": "int4"}, "group_size": 32, "cluster": "2x2", "epilogue": "silu(gate + bg[n]) * up"},
    {
        "dtype": {"a": "bf16", "b": "int8", "out": "fp32"},
        "group_size": 64,
        "tile": "48x192x128",
        "epilogue": "acc + c[m, n]",
    },
    {"dtype": {"a": "bf16", "b": "int4"}, "tile": "32x128x128", "cluster_k": 3},
    {"dtype": {"a": "bf16", "b": "int8"}, "tile": "256x128x64", "cluster": "1x2"},
    {"dtype": {"a": "fp16", "b": "int8"}, "group_size": 32, "tile": "16x64x64", "cluster": "2x1", "cluster_k": 2},
    {"dtype": {"a": "fp16", "b": "int8"}, "tile": "128x256x128", "cluster": "1x2", "schedule": "stream_k"},
    {
        "op": "grouped_gemm",
        "dtype": {"a": "fp16", "b": "int8"},
        "group_size": 32,
        "tile": "32x64x128",
        "cluster": "2x1",
    },
    {"op": "moe_gemm", "dtype": {"a": "bf16", "b": "int4"}, "tile": "64x256x128", "epilogue": "gate * s[e] * up"},
    BLOCKS | {"tile": "128x256x128", "cluster": "1x2"},
    BLOCKS | {"tile": "128x128x128", "schedule": "stream_k", "epilogue": "silu(gate + bg[n]) * up + c[m, n]"},
    BLOCKS | {"tile": "64x48x128", "cluster_k": 2, "epilogue": "y = acc[2 * n] * acc[2 * n + 1]; s[m] = sum(y); y"},
    BLOCKS | {"op": "moe_gemm", "tile": "64x128x128", "pingpong": True, "epilogue": "acc + bias[e, n]"},
    {"op": "grouped_gemm", "dtype": "int8", "scales": BY_COLUMN, "tile": "128x64x128", "epilogue": "gate * up"},
    {"dtype": {"a": "e5m2", "b": "e4m3"}, "scales": {"a": [1, 128], "b": "column"}, "tile": "128x40x128"},
    {"dtype": "int8", "scales": {"a": "row", "b": "column"}, "layout": {"b": "row"}, "tile": "48x128x128"},
    {"dtype": "e4m3", "precision": "fast", "scales": {"a": "tensor", "b": "tensor"}, "epilogue": "gate * up"},
    {"dtype": {"a": "bf16", "b": "mxfp4"}, "tile": "16x128x128", "cluster_k": 2},
    {"dtype": {"a": "fp16", "b": "nvfp4"}, "cluster": "2x2", "epilogue": "silu(gate + bg[n]) * up"},
    {"op": "moe_gemm", "dtype": {"a": "fp16", "b": "mxfp4"}, "tile": "32x256x128", "epilogue": "acc[2 * n] + b[e, n]"},
    {"op": "grouped_gemm", "dtype": {"a": "bf16", "b": "nvfp4", "out": "fp32"}, "tile": "96x64x128"},
    {"op": "attention", "head_dim": 128, "mask": True},
    {"op": "attention", "head_dim": 128, "kv_dtype": "e4m3", "dtype": "fp16"},
    {"op": "attention", "head_dim": 72, "head_dim_v": 64, "kv_dtype": "e5m2", "mask": True, "tile": "64x96"},
    {"op": "attention", "head_dim": 32, "head_dim_v": 256, "kv_dtype": "e4m3", "tile": "64x48", "score": "s * s"},
    {"op": "attention", "head_dim": 64, "mask": True, "tile": "192x64", "layout": {"v": "col"}, "score": "s + a[h]"},
    {"op": "attention", "head_dim": 576},
    {"op": "attention", "head_dim": 512, "dtype": "fp16", "mask": True, "score": "cap * tanh(s / cap)"},
    {"op": "attention", "head_dim": 128, "dtype": "e4m3"},
    {
        "op": "attention",
        "head_dim": 24,
        "dtype": "e5m2",
        "kv_dtype": "e4m3",
        "tile": "64x48",
        "stages": 3,
        "score": "s * s",
    },
    {"op": "attention", "head_dim": 128, "dropout": True},
    *BACKWARD,
    {"op": "attention_backward", "head_dim": 128, "chained": False},
    {"op": "attention_backward", "head_dim": 56, "dtype": "fp16", "causal": True},
    {"op": "attention_backward", "head_dim": 128, "mask": True},
    {"op": "attention_backward", "head_dim": 64, "mask": True, "causal": True},
    {"op": "attention", "head_dim": 120, "dtype": "e4m3", "kv_dtype": "e5m2", "wide_v": True},
    {"op": "attention", "head_dim": 128, "kv_dtype": "e4m3", "tile": "16x128", "causal": True},
    {
        "op": "attention",
        "head_dim": 24,
        "head_dim_v": 88,
        "kv_dtype": "e5m2",
        "dtype": "fp16",
        "tile": "16x256",
        "warps": "1x8",
    },
    {"op": "attention", "head_dim": 120, "tile": "16x64", "score": "s + a[h] * (j - i)"},
    {"tile": "8x128x64", "warps": "1x8", "schedule": "stream_k", "epilogue": "gelu(acc + bias[n]) + c[m, n]"},
    {"tile": "40x128x128", "warps": "1x4", "cluster": "2x1", "cluster_k": 2, "epilogue": "silu(gate) * up"},
    {"dtype": {"a": "bf16", "b": "int4"}, "tile": "24x256x128"},
    {"op": "attention_backward", "head_dim": 40, "head_dim_v": 72, "stages": 2},
    {"op": "conv_transpose2d", "turned": True, "tile": "192x96x64", "cluster": "2x2", "epilogue": "acc + bias[n]"},
    {"op": "conv_transpose3d", "turned": True, "tile": "128x64x64"},
    {"op": "conv_transpose3d", "dtype": "fp16", "tile": "128x64x64", "cluster": "1x2"},
    {"op": "conv2d_filter_grad", "tile": "128x192x64", "cluster": "1x2"},
    {"op": "grouped_weight_grad", "tile": "128x128x64", "cluster": "2x2", "pingpong": True},
    {"addends": ["bf16"]},
    {"addends": ["bf16"], "staged_addends": True},
    {"addends": ["bf16"] * 3, "staged_addends": True, "tile": "32x128x128", "cluster_k": 2, "epilogue": "gate * up"},
    {"addends": ["bf16"] * 2, "staged_addends": True, "tile": "128x128x64", "layout": {"b": "row"}, "pingpong": True},
    {"tile": "128x96x64", "invariant": True, "epilogue": "ss[m] = sum(acc * acc); lse[m] = logsumexp(acc); acc"},
    {"dtype": {"a": "fp16", "b": "int4"}, "tile": "32x128x128", "addends": ["fp16", "bf16"], "epilogue": "gate * up"},
    {"dtype": "int8", "tile": "256x48x128", "addends": ["bf16"], "epilogue": "acc[2 * n] - acc[2 * n + 1]"},
    W4A8,
    W4A8 | {"tile": "32x256x128", "cluster_k": 2, "group_size": 32, "epilogue": "silu(gate + bg[n]) * up"},
    W4A8 | {"op": "moe_gemm", "tile": "64x128x128", "group_size": 64},
    {"op": "grouped_gemm", "dtype": {"a": "e5m2", "b": "int4", "out": "fp32"}, "tile": "16x64x128", "cluster": "1x1"},
    {"dtype": {"a": "bf16", "b": "int4"}, "tile": "8x128x128", "addends": ["bf16"], "epilogue": "gate * up + c[m, n]"},
    BLOCKS | {"op": "grouped_gemm", "tile": "128x128x128", "cluster": "2x1"},
    W4A8 | {"op": "moe_gemm", "tile": "32x128x128", "cluster": "2x2"},
    THIN | {"tile": "8x256x128", "addends": ["bf16"], "epilogue": "silu(gate) * up + c[m, n]"},
    THIN | {"tile": "8x192x128", "warps": "1x12", "group_size": 32, "schedule": "stream_k"},
    THIN | {"dtype": {"a": "fp16", "b": "int8"}, "tile": "8x192x64", "warps": "1x4"},
    THIN | {"dtype": {"a": "bf16", "b": "nvfp4"}, "tile": "8x128x128"},
    # The last two boxes of each of these overlap.
    {"tile": "128x112x64", "outputs": {"y": "fp32", "q": "e4m3"}, "epilogue": "y[m, n] = acc; q[m, n] = acc / 64; acc"},
    {"tile": "256x88x64", "cluster": "1x2", "epilogue": "acc + c[m, n]"},
    {"op": "moe_gemm", "tile": "128x144x64", "epilogue": "acc * r[m]"},
    {"op": "conv_transpose2d", "tile": "128x80x64"},
]
PORTABLE_CORNERS = [
    {},
    {"tile": "16x16x64", "warps": "1x1", "stages": 2, "raster": "along_n"},
    {"tile": "96x192x64", "warps": "2x3", "schedule": "split_k", "splits": 5},
    {"tile": "128x128x32", "warps": "8x2", "epilogue": "relu(acc + r[m]) * c[m, n]"},
    {"op": "conv2d", "pointwise": True, "tile": "64x64x64", "epilogue": "sigmoid(gate) * up"},
    {"op": "attention", "head_dim": 64, "tile": "128x64", "warps": "4x1"},
    {"op": "attention", "head_dim": 128, "tile": "128x128", "warps": "4x1"},
    {"op": "attention", "head_dim": 256, "causal": True},
    {"op": "attention", "head_dim": 24, "tile": "96x16", "warps": "6x1", "stages": 5},
    {"dtype": "fp32"},
    {"dtype": {"a": "e4m3", "b": "e5m2", "out": "e4m3"}, "tile": "64x128x128", "epilogue": "acc * sa[m] * sb[n]"},
    {"dtype": "int8"},
    {"op": "grouped_gemm", "dtype": "e4m3", "precision": "fast", "tile": "64x128x64"},
    {"dtype": {"a": "bf16", "b": "int4"}, "tile": "16x128x128"},
    {"dtype": {"a": "fp16", "b": "int4"}, "group_size": 32, "epilogue": "silu(gate + bg[n]) * up"},
    {"dtype": {"a": "bf16", "b": "int8", "out": "fp32"}, "group_size": 64, "tile": "48x96x128", "warps": "3x4"},
    {"op": "grouped_gemm", "dtype": {"a": "fp16", "b": "int8"}, "tile": "32x32x128"},
    {"op": "moe_gemm", "dtype": {"a": "bf16", "b": "int4"}, "tile": "64x128x128", "epilogue": "gate * s[e] * up"},
    BLOCKS | {"tile": "64x128x128", "epilogue": "silu(gate + bg[n]) * up + c[m, n]"},
    {"op": "moe_gemm", "dtype": "int8", "scales": BY_COLUMN, "tile": "48x96x128", "warps": "3x2"},
    {"dtype": "int8", "scales": {"a": "row", "b": "column"}, "tile": "64x128x128", "epilogue": "gate * up"},
    {"dtype": {"a": "bf16", "b": "nvfp4"}, "tile": "16x128x128", "epilogue": "gate * up"},
    {"op": "grouped_gemm", "dtype": {"a": "fp16", "b": "mxfp4"}, "tile": "32x32x128"},
    {"op": "attention", "head_dim": 128, "mask": True, "tile": "128x128", "warps": "4x1"},
    {"op": "attention", "head_dim": 72, "kv_dtype": "e4m3", "mask": True, "tile": "64x96", "stages": 2},
    {"op": "attention", "head_dim": 64, "dropout": True, "mask": True},
    *BACKWARD,
    {"tile": "128x128x32", "warps": "2x4", "addends": ["bf16"], "epilogue": "relu(acc + bias[n])"},
    W4A8 | {"tile": "32x128x128", "epilogue": "silu(gate) * up"},
    {"op": "moe_gemm", "dtype": {"a": "e5m2", "b": "int4"}, "group_size": 32, "scales": {"a": "row"}},
]
UNSTAGED = [
    {},
    {"tile": "16x8x32", "dtype": {"a": "fp16", "out": "fp32"}, "epilogue": "alpha * acc + beta[()] * c[m, n]"},
    {"tile": "32x32x128", "epilogue": "silu(gate + bg[n]) * (up + bu[n])"},
    {"tile": "64x96x64", "warps": "2x2", "epilogue": "gelu(acc * scale[m] + bias[n])"},
    {"tile": "128x24x32", "warps": "8x1", "raster": "along_m", "addends": ["fp16"]},
    {"tile": "48x32x32", "epilogue": "silu(acc[2 * n]) * acc[2 * n + 1]"},
    {"tile": "16x32x64", "epilogue": "y = acc + c[m, n]; squares[m] = sum(y * y); peaks[n] = max(y); y"},
    {"tile": "16x128x32", "warps": "1x2", "epilogue": "s[m, n // 128] = max(abs(acc)); acc / s[m, n // 128]"},
    {"op": "conv2d", "pointwise": True, "tile": "32x16x64", "epilogue": "relu(acc + bias[n] + c[m, n]) * r[m]"},
    {
        "empty": True,
        "epilogue": "y = acc + c[m, n] * d[m, n]; z[m, n] = y; ss[m] = sum(y * y); t[n] = sum(y); y * g[n]",
    },
    {"dtype": {"a": "bf16", "b": "int4"}, "tile": "16x56x128"},
    {"dtype": {"a": "fp16", "b": "int4"}, "group_size": 32, "tile": "32x64x128", "epilogue": "silu(gate + bg[n]) * up"},
    {"dtype": {"a": "bf16", "b": "int8", "out": "fp32"}, "group_size": 64, "tile": "32x48x128", "warps": "2x2"},
]
DIRECT = [
    {"op": "conv_transpose2d", "depthwise": True},
    {"op": "conv_transpose2d", "patch": {"size": 3, "channels": 4}},
    {"op": "conv2d", "depthwise": True, "dtype": "fp16", "epilogue": "relu6(acc + bias[n])"},
    {
        "op": "conv2d",
        "depthwise": True,
        "dtype": {"a": "bf16", "out": "fp32"},
        "epilogue": "acc * r[m] + t[()] * c[m, n]",
    },
    {"op": "conv2d", "patch": {"size": 3, "channels": 4}, "epilogue": "relu(acc + bias[n])"},
    {"op": "conv2d", "patch": {"size": 7, "channels": 1}, "dtype": "fp16", "tile": "112x48x16"},
    {"op": "conv2d", "patch": {"size": 3, "stride": 2, "channels": 24}},
    {"op": "conv2d", "patch": {"size": 3, "stride": 2, "channels": 2, "images": 2}, "epilogue": "acc * r[m] + c[m, n]"},
    {"op": "conv2d", "patch": {"size": [1, 4], "stride": 3, "dilation": 2, "channels": 1, "filters": 2}},
    {
        "op": "conv2d",
        "patch": {"size": 2, "channels": 11, "filters": 5},
        "dtype": {"a": "fp16", "out": "fp32"},
        "epilogue": "acc * r[m] + t[()] * c[m, n]",
    },
]


def _legal(keys):
    try:
        design(**keys)
    except RuleError:
        return False
    return True


@functools.cache
def legal_rows(op):
    """Each row has one (factor, index of its value) for every factor."""
    axes = [[(name, index) for index in range(len(values))] for name, values in FACTORS[op].items()]
    return [row for row in itertools.product(*axes) if _legal(keys_of(op, row))]


def keys_of(op, row):
    keys = {key: value for name, index in row for key, value in FACTORS[op][name][index].items()}
    return {"op": op.split()[-1], "arch": "sm_89" if op.startswith("portable") else HOPPER, **keys}


def pairs(row):
    return set(itertools.combinations(row, 2))


@functools.cache
def chosen_rows(op):
    """Each row costs a compile, so this is the shortest of several covers."""
    rows = [(row, pairs(row)) for row in legal_rows(op)]
    return min((_greedy_cover(random.Random(seed).sample(rows, len(rows))) for seed in range(12)), key=len)


def _greedy_cover(rows):
    missing, chosen = set().union(*(covered for _, covered in rows)), []
    while missing:
        row, covered = max(rows, key=lambda candidate: len(candidate[1] & missing))
        chosen.append(row)
        missing -= covered
    return chosen


@functools.cache
def specs():
    """Those for Hopper, and the portable ones."""
    rows = [keys_of(op, row) for op in FACTORS for row in chosen_rows(op)]
    hopper, portable = ([keys for keys in rows if (keys["arch"] == HOPPER) == which] for which in (True, False))
    everywhere = DIRECT + [keys | {"stages": 0} for keys in UNSTAGED]
    return hopper + CORNERS + everywhere, portable + PORTABLE_CORNERS + everywhere


def designs():
    return [design(f"case{index}", **spec) for index, spec in enumerate(specs()[0])]


def portable_design(index, arch):
    """None where the architecture lacks the format."""
    try:
        return design(f"portable{index}", **{**specs()[1][index], "arch": arch})
    except RuleError as error:
        if error.key != "arch":
            raise
        return None


def describe(case):
    spec = case.kernel.spec
    shapes = ["x".join(map(str, spec[key])) for key in ("tile", "warps", "cluster") if key in spec]
    return "-".join(
        [case.kernel.name, case.kernel.arch, case.kernel.op, "".join(spec.get("layout", {}).values()), *shapes]
    )
