"""Runs layers of Llama-3-8B's shape from a bundle, beside torch: prefill, then one step of decoding, in CUDA graphs.

First: codegen emit --config examples/models.yaml --out models && codegen build models
"""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaModel

import runtime
import runtime.torch
from codegen.bench.timing import microseconds


class Cache:
    """One layer's keys and values. A prompt fills all but the last place, and a step of decoding fills that."""

    def __init__(self, config: Any, tokens: int) -> None:
        self.held = torch.zeros(2, 1, config.num_key_value_heads, tokens + 1, config.head_dim, device="cuda").bfloat16()

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        decoding = keys.shape[2] == 1
        places = slice(-1, None) if decoding else slice(-1)
        self.held[0, :, :, places], self.held[1, :, :, places] = keys, values
        return (self.held[0], self.held[1]) if decoding else (keys, values)


def feed_forward(kernels: runtime.torch.Wrapped, gate_up: Any, down: Any, x: Any) -> Any:
    return down(kernels.gemm(x, gate_up, epilogue="silu(gate) * up"))


def ours(original: Any, kernels: runtime.torch.Wrapped, bits: int | None) -> Any:
    model = copy.deepcopy(original)
    for mlp in (layer.mlp for layer in model.layers):
        gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).T
        del mlp.gate_proj, mlp.up_proj
        mlp.forward = functools.partial(
            feed_forward, kernels, kernels.quantize(gate_up, bits=bits) if bits else gate_up, mlp.down_proj
        )
    runtime.torch.swap(model, kernels, bits=bits)
    model.set_attn_implementation(runtime.torch.register_attention(kernels))
    return model


def phases(model: Any, x: Any, compiled: bool) -> list[Callable[[int], Any]]:
    """Prefill of all but the last of the tokens `x`, and decoding of the last."""
    caches = [Cache(model.config, x.shape[1] - 1) for _ in model.layers]
    cos, sin = model.rotary_emb(x, torch.arange(x.shape[1], device="cuda")[None])
    layers = [torch.compile(layer, fullgraph=True, dynamic=False) if compiled else layer for layer in model.layers]

    def run(tokens: slice, _: int) -> Any:
        hidden = x[:, tokens]
        for layer, cache in zip(layers, caches, strict=True):
            hidden = layer(hidden, position_embeddings=(cos[:, tokens], sin[:, tokens]), past_key_values=cache)
        return hidden

    return [functools.partial(run, tokens) for tokens in (slice(-1), slice(-1, None))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", default="models")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--compile", action="store_true", help="put both sides through torch.compile")
    arguments = parser.parse_args()
    kernels = runtime.torch.wrap(runtime.load(arguments.bundle, compile=False))
    torch.set_grad_enabled(False)
    torch.compiler.config.recompile_limit = 64
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        original = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=arguments.layers, vocab_size=8)).bfloat16().eval()
        x = torch.randn(1, arguments.tokens + 1, 4096).bfloat16()
    models = {"torch": original, "bf16": ours(original, kernels, None), "int4": ours(original, kernels, 4)}
    runs = zip(*(phases(model, x, arguments.compile) for model in models.values()), strict=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for phase, calls in zip(("prefill", "decode"), runs, strict=True):
            expected, *results = (call(0).float() for call in calls)
            peer, *times = microseconds(calls, sets=1, rough_us=1000)
            for name, result, time in zip(("bf16", "int4"), results, times, strict=True):
                error = (result - expected).norm() / expected.norm()
                speed = f"{time:,.0f} µs against {peer:,.0f}, {peer / time:.2f} times as fast"
                print(f"{phase} {name}: {speed}; off by {error:.3f}")


if __name__ == "__main__":
    main()
