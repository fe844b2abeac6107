"""Runs layers of Llama-3-8B's shape from a bundle, beside torch: prefill, then one step of decoding, in CUDA graphs.

First: codegen emit --config examples/models.yaml --out models && codegen build models
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaModel
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from cutlass_codegen import runtime
from cutlass_codegen.bench.timing import microseconds

RMS = "(1 / sqrt(norm[m] ** 2 * share + eps))"  # what RMSNorm multiplies a row by. Its weight is folded into the next


class Cache:
    """One layer's keys and values. A prompt fills all but the last place, and a step of decoding fills that."""

    def __init__(self, config: Any, tokens: int) -> None:
        self.held = torch.zeros(2, 1, config.num_key_value_heads, tokens + 1, config.head_dim, device="cuda").bfloat16()

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        decoding = keys.shape[2] == 1
        places = slice(-1, None) if decoding else slice(-1)
        self.held[0, :, :, places], self.held[1, :, :, places] = keys, values
        return (self.held[0], self.held[1]) if decoding else (keys, values)


class Layer(torch.nn.Module):  # type: ignore[misc]
    """Four products and the attention. Their epilogues finish the norms, gate, and add the residuals."""

    def __init__(self, original: Any, kernels: runtime.torch.Wrapped, bits: int | None) -> None:
        def joined(*layers: Any, norm: Any = None) -> Any:
            weight = torch.cat([layer.weight for layer in layers])
            weight = (weight * norm.weight if norm else weight).T
            return kernels.quantize(weight, bits=bits) if bits else weight

        super().__init__()
        attention, mlp, self.kernels = original.self_attn, original.mlp, kernels
        self.qkv = joined(attention.q_proj, attention.k_proj, attention.v_proj, norm=original.input_layernorm)
        self.gate_up = joined(mlp.gate_proj, mlp.up_proj, norm=original.post_attention_layernorm)
        self.out, self.down = joined(attention.o_proj), joined(mlp.down_proj)
        self.head_dim, config = attention.head_dim, attention.config
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.norm = {"share": 1 / config.hidden_size, "eps": config.rms_norm_eps}

    def normed(self, x: Any, weight: Any, epilogue: str) -> Any:
        norm = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)
        return self.kernels.gemm(x, weight, epilogue=epilogue, norm=norm, **self.norm)

    def forward(self, x: Any, position_embeddings: tuple[Any, Any], past_key_values: Cache) -> Any:
        heads = self.normed(x, self.qkv, f"acc * {RMS}").unflatten(2, (-1, self.head_dim))
        q, k, v = heads.transpose(1, 2).split(self.heads, 1)
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        attended = self.kernels.attention(q, *past_key_values.update(k, v), causal=True, out_layout="bshd")
        x = self.kernels.gemm(attended.flatten(2), self.out, epilogue="acc + skip[m, n]", skip=x)
        hidden = self.normed(x, self.gate_up, f"silu(gate * {RMS}) * up * {RMS}")
        return self.kernels.gemm(hidden, self.down, epilogue="acc + skip[m, n]", skip=x)


def phases(model: Any, layers: list[Any], x: Any, compiled: bool) -> list[Callable[[int], Any]]:
    """Prefill of all but the last of the tokens `x`, and decoding of the last."""
    caches = [Cache(model.config, x.shape[1] - 1) for _ in layers]
    cos, sin = model.rotary_emb(x, torch.arange(x.shape[1], device="cuda")[None])
    layers = [torch.compile(layer, fullgraph=True, dynamic=False) if compiled else layer for layer in layers]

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
    ours = ([Layer(layer, kernels, bits) for layer in original.layers] for bits in (None, 4))
    runs = zip(*(phases(original, layers, x, arguments.compile) for layers in (original.layers, *ours)), strict=True)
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
