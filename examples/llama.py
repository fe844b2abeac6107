"""Runs layers of Llama-3-8B's shape from a bundle, beside torch: prefill, then steps of decoding, in CUDA graphs.

Each layer is four products and one attention, on a paged cache. The norms, RoPE, the cache's update, the gate and the
residuals are all in the products' epilogues, which are in models.yaml.

First: codegen emit --config examples/models.yaml --out models && codegen build models
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaModel

from cutlass_codegen import runtime
from cutlass_codegen.bench.timing import microseconds

HIDDEN, HEADS, KV_HEADS, HEAD_DIM, PAGE = 4096, 32, 8, 128, 128
WAYS = "bf16", "int4", "invariant"  # in the last, a token has the same bits in any batch


class Stream(NamedTuple):
    """The residual stream, as one product leaves it for the next. RMSNorm is `out * rsqrt(ss / HIDDEN + eps)`."""

    out: Any  # times the next norm's weight
    carried: Any
    ss: Any  # each row's sum of squares


class Step(NamedTuple):
    """Where some new tokens of each sequence go."""

    pos: Any
    slot: Any
    page_table: Any
    lengths: Any


class Layer:
    def __init__(self, original: Any, next_norm: Any, kernels: runtime.Library, way: str, pages: int) -> None:
        def joined(*layers: Any) -> Any:
            weight = torch.cat([layer.weight for layer in layers]).T
            return kernels.quantize(weight, bits=4) if way == "int4" else weight

        attention, mlp, family = original.self_attn, original.mlp, "int4_" * (way == "int4")
        self.qkv, self.out = joined(attention.q_proj, attention.k_proj, attention.v_proj), joined(attention.o_proj)
        self.gate_up, self.down = joined(mlp.gate_proj, mlp.up_proj), joined(mlp.down_proj)
        self.gammas = original.post_attention_layernorm.weight, next_norm.weight
        self.rope, self.gated = kernels[family + "rope"], kernels[family + "gated"]
        self.residual = kernels["invariant_residual" if way == "invariant" else family + "residual"]
        self.attend = kernels["attend"]
        self.cache = torch.zeros(2, pages, PAGE, KV_HEADS, HEAD_DIM, device="cuda", dtype=torch.bfloat16)

    def __call__(self, x: Stream, step: Step, cos: Any, sin: Any) -> Stream:
        keys, values = self.cache.view(2, -1, KV_HEADS * HEAD_DIM)
        where = {"pos": step.pos, "slot": step.slot, "c": cos, "s": sin}
        qkv = self.rope(x.out, self.qkv, ss=x.ss, out={"keys": keys, "values": values}, **where).out
        q = qkv[..., :HIDDEN].unflatten(-1, (HEADS, HEAD_DIM))
        attended = self.attend(q, *self.cache, layout="bshd", page_table=step.page_table, kv_lengths=step.lengths)
        x = self.residual(attended.flatten(2), self.out, residual=x.carried, gamma=self.gammas[0])
        hidden = self.gated(x.out, self.gate_up, ss=x.ss)
        return Stream(*self.residual(hidden, self.down, residual=x.carried, gamma=self.gammas[1]))


class Ours:
    """Each sequence has pages anywhere in the cache."""

    def __init__(self, model: Any, bundle: str, way: str, sequences: int, tokens: int) -> None:
        kernels = runtime.load(bundle, compile=False, invariant=way == "invariant")
        each, self.first_norm = tokens // PAGE + 1, model.layers[0].input_layernorm
        norms = [*(layer.input_layernorm for layer in model.layers[1:]), model.norm]
        self.layers = [
            Layer(x, norm, kernels, way, sequences * each) for x, norm in zip(model.layers, norms, strict=True)
        ]
        self.pages = torch.randperm(sequences * each, device="cuda", dtype=torch.int32).view(sequences, each)
        self.tables = [x[0] for x in model.rotary_emb(model.norm.weight, torch.arange(tokens + 1, device="cuda")[None])]

    def prepare(self, x: Any, start: int) -> Callable[[int], Any]:
        pos = torch.arange(start, start + x.shape[1], device="cuda", dtype=torch.int32).repeat(len(x), 1)
        pages = self.pages[: len(x)]
        step = Step(pos, pages.gather(1, pos.long() // PAGE) * PAGE + pos % PAGE, pages, pos[:, -1] + 1)
        first = Stream(x * self.first_norm.weight, x, x.float().square().sum(-1))

        def run(_: int) -> Any:
            stream = first
            for layer in self.layers:
                stream = layer(stream, step, *self.tables)
            return stream.carried

        return run

    def share_prompt(self) -> None:
        for layer in self.layers:
            layer.cache[:, self.pages[1:]] = layer.cache[:, self.pages[:1]]


class Cache:
    """One of torch's layers' keys and values. A prompt fills all but the last place, and decoding fills that."""

    def __init__(self, held: Any) -> None:
        self.keys, self.values = held

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        decoding = keys.shape[2] == 1
        places = slice(-1, None) if decoding else slice(-1)
        self.keys[:, :, places], self.values[:, :, places] = keys, values
        return (self.keys, self.values) if decoding else (keys, values)


class Theirs:
    def __init__(self, model: Any, mode: str | None, sequences: int, tokens: int) -> None:
        self.model, shape = model, (sequences, KV_HEADS, tokens + 1, HEAD_DIM)
        self.layers = [torch.compile(x, fullgraph=True, dynamic=False, mode=mode) if mode else x for x in model.layers]
        self.held = [[model.norm.weight.new_zeros(shape) for _ in "kv"] for _ in self.layers]

    def prepare(self, x: Any, start: int) -> Callable[[int], Any]:
        tables = self.model.rotary_emb(x, torch.arange(start, start + x.shape[1], device="cuda")[None])
        caches = [Cache([array[: len(x)].detach() for array in pair]) for pair in self.held]

        def run(_: int) -> Any:
            hidden = x
            for layer, cache in zip(self.layers, caches, strict=True):
                hidden = layer(hidden, position_embeddings=tables, past_key_values=cache)
            return hidden

        return run

    def share_prompt(self) -> None:
        for array in (array for pair in self.held for array in pair):
            array[1:] = array[:1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", default="models")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--batch", type=int, default=32, help="of the second step of decoding")
    parser.add_argument("--compile", action="store_true", help="race torch.compile, in the quicker of two modes")
    arguments = parser.parse_args()
    tokens, sizes = arguments.tokens, (arguments.batch, arguments.tokens)
    torch.set_grad_enabled(False)
    torch.compiler.config.recompile_limit = 64
    config = {
        "hidden_size": HIDDEN,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "rms_norm_eps": 1e-5,
    }
    with torch.device("cuda"):
        config |= {"intermediate_size": 14336, "num_hidden_layers": arguments.layers, "vocab_size": 8}
        model = LlamaModel(LlamaConfig(**config)).bfloat16().eval()
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
        prompt, next_tokens = (torch.randn(*shape, HIDDEN).bfloat16() for shape in ((1, tokens), (arguments.batch, 1)))
    modes = ["default", "max-autotune-no-cudagraphs"] if arguments.compile else [None]
    sides: list[Ours | Theirs] = [Ours(model, arguments.bundle, way, *sizes) for way in WAYS]
    sides += [Theirs(model, mode, *sizes) for mode in modes]
    phases = {
        "prefill": (prompt, 0),
        "decode": (next_tokens[:1], tokens),
        f"decode {arguments.batch}": (next_tokens, tokens),
    }
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for phase, (x, start) in phases.items():
            calls = [side.prepare(x, start) for side in sides]
            *results, expected = (call(0).float() for call in calls)
            times = microseconds(calls, sets=1, rough_us=1000)
            for name, result, time in zip(WAYS, results, times, strict=False):
                error, peer = (result - expected).norm() / expected.norm(), min(times[len(WAYS) :])
                speed = f"{time:,.0f} µs against {peer:,.0f}, {peer / time:.2f} times as fast"
                print(f"{phase} {name}: {speed}; off by {error:.3f}")
            for side in sides:
                side.share_prompt()


if __name__ == "__main__":
    main()
