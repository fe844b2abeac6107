"""Seeded calls of every operation on arrays with no memory, in awkward sizes, strides and options. Some are wrong."""

import math
import random

import runtime
from runtime.quantized.layout import Layout

from .fake_gpu import Array

EPILOGUES = [None, None, "acc * alpha + bias[n]", "silu(gate) * up", "acc * r[m] + t[()] * c[m, n]"]


class Drawer:
    """`kind` seeds the options and the ways in which arrays lie, and `seed` the sizes."""

    def __init__(self, kind, seed):
        self.kind, self._sizes, self._address = random.Random(kind), random.Random(seed), 1 << 44

    def size(self, most=600):
        draw = self._sizes
        return draw.choice([draw.randint(0, 3), draw.randint(1, most), *[8 * draw.randint(1, max(most // 8, 1))] * 4])

    def array(self, *shape, dtype="bf16", plain=False):
        way = "dense" if plain else self.kind.choice(["dense"] * 6 + ["turned", "turned", "padded", "odd", "repeated"])
        order = [*range(len(shape))]
        if way == "turned":
            order[-2:] = order[:-3:-1]
        strides, step = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis], step = step, step * (shape[axis] + 8 * (way == "padded"))
        if way == "repeated" and shape:
            strides[0] = 0
        self._address += 1 << 40
        return Array(*shape, dtype=dtype, strides=tuple(strides), address=self._address + 8 * (way == "odd"))

    def weight(self, *shape):
        if self.kind.random() < 0.75:
            return self.array(*shape)
        layout = Layout(shape, self.kind.choice([4, 8]), self.kind.choice([32, 128, None]), ("scales", "offsets"))
        order = self.array(*shape[:-1], dtype="int32", plain=True) if self.kind.random() < 0.3 else None
        words = self.array(*layout.words_shape, dtype="int32", plain=True)
        return runtime.QuantizedWeight(words, self.array(*layout.factors_shape, plain=True), order, layout)

    def options(self, leading, columns):
        """An epilogue with its operands, and perhaps `out` and `sms`."""
        source = self.kind.choice(EPILOGUES)
        n, text = columns // (1 + ("gate" in (source or ""))), source or ""
        shapes = {"bias[": (n,), "r[": leading, "c[": (*leading, n), "t[": (1,)}
        options = {key[:-1]: self.array(*shape) for key, shape in shapes.items() if key in text}
        options |= {"alpha": 1.5} if "alpha" in text else {}
        options |= {"out": self.array(*leading, n)} if self.kind.random() < 0.5 else {}
        return options | {"epilogue": source, "sms": self.kind.choice([None, None, None, 7])}

    def gemm(self):
        batch, m, n, k = (
            [self.size(5) for _ in range(self.kind.choice([0, 0, 1, 2]))],
            *map(self.size, (5000, 900, 3000)),
        )
        b = self.weight(*batch[self.kind.choice([0, 1, 2]) :], k, n)
        schedule = self.kind.choice([{}, {}, {}, {"schedule": "stream_k"}, {"splits": 3}])
        return [self.array(*batch, m, k), b], self.options((*batch, m), n) | schedule

    def grouped_gemm(self):
        tokens, experts, n, k = map(self.size, (5000, 20, 600, 3000))
        arrays = [self.array(tokens, k), self.weight(experts, k, n), self.array(experts, dtype="int32")]
        return arrays, self.options((tokens,), n)

    def moe_gemm(self):
        tokens, picks, experts, n, k = map(self.size, (900, 4, 20, 600, 3000))
        arrays = [self.array(tokens, k), self.weight(experts, k, n), self.array(tokens, picks, dtype="int64")]
        return arrays, self.options((tokens, picks), n)

    def moe(self):
        tokens, picks, experts, hidden, width = map(self.size, (900, 4, 20, 300, 900))
        weights = self.weight(experts, width, 2 * hidden), self.weight(experts, hidden, width)
        routing = self.array(tokens, picks, dtype="int32"), self.array(tokens, picks, dtype="fp32")
        return [self.array(tokens, width), *weights, *routing], {}

    def conv2d(self):
        batch, height, width, channels, filters = map(self.size, (5, 40, 40, 130, 130))
        taps, stride, groups = (self.kind.choice(x) for x in ([1, 1, 3, 5], [1, 1, 2], [1, 1, 1, 2, "depthwise"]))
        channels = self.kind.choice([channels, 64])
        if groups == "depthwise":
            groups, channels, filters = max(channels, 1), 1, 1
        x, w = self.array(batch, height, width, groups * channels), self.array(groups * filters, taps, taps, channels)
        pixels = (batch, *(math.ceil(side / stride) for side in (height, width)))
        padding = self.kind.choice([taps // 2, "same"])
        return [x, w], self.options(pixels, groups * filters) | {"stride": stride, "padding": padding, "groups": groups}

    def attention(self):
        batch, kv_heads, queries, keys = map(self.size, (9, 5, 900, 9000))
        group, d, form = (self.kind.choice(x) for x in ([1, 4], [64, 128], ["plain", "plain", "paged", "packed"]))
        queries = self.kind.choice([1, queries, queries])
        options = {"causal": self.kind.choice([None, True, "top_left"]), "window": self.kind.choice([None, None, 300])}
        q_shape, kv_shape = (batch, kv_heads * group, queries, d), (batch, kv_heads, keys, d)
        if form == "packed":
            q_shape, kv_shape = (queries, kv_heads * group, d), (keys, kv_heads, d)
            options |= {f"cu_seqlens_{x}": self.array(batch + 1, dtype="int32", plain=True) for x in "qk"}
        elif form == "paged":
            kv_shape = (self.size(), kv_heads, 16, d)
            options |= {"page_table": self.array(batch, keys // 16, dtype="int64")}
            options |= {"kv_lengths": self.array(batch, dtype="int32")} if self.kind.random() < 0.5 else {}
        elif self.kind.random() < 0.3:
            options |= {"score": "cap * s + bias[h, j]", "cap": 2.0, "bias": self.array(kv_heads * group, keys)}
        options |= {"out": self.array(*q_shape)} if self.kind.random() < 0.5 else {}
        options["return_lse"] = self.kind.random() < 0.3
        return [self.array(*q_shape), self.array(*kv_shape), self.array(*kv_shape)], options

    def pack_filter(self):
        return [self.array(*map(self.size, (70, 40, 4, 4)), dtype="fp32")], {"dtype": "fp16"}


OPERATIONS = ("gemm", "grouped_gemm", "moe_gemm", "moe", "conv2d", "attention", "pack_filter")


def outcome(library, gpu, op, kind, seed):
    """The launches of one call, with its results' shapes and strides; or its error."""
    arrays, options = getattr(Drawer(kind, seed), op)()
    gpu.reset()
    try:
        result = getattr(library, op)(*arrays, **options)
    except runtime.Error as error:
        return type(error).__name__, str(error)
    results = [getattr(x, "data", x) for x in (result if isinstance(result, tuple) else [result])]
    return list(gpu.launches), [(x.shape, x.strides, x.dtype) for x in results]
