"""Runs a layer of DeepSeek-V3's true size, with random weights, beside `transformers`' own module in bf16.

Its weights are fp8 in blocks of 128 by 128, and its attention works on the latent cache itself. It needs about 45 GB.
"""

import argparse
from typing import Any

import torch
from transformers import DeepseekV3Config, DeepseekV3Model

import cutlass_codegen
from cutlass_codegen import runtime

HEADS, PLAIN, ROTATED, LATENT = 128, 128, 64, 512
ROPE = "where(n % {0} < {1}, acc, acc * c[m, n % 64 // 2] + rotate_pairs(acc) * s[m, n % 64 // 2])"


class Layer:
    def __init__(self, original: Any, kernels: runtime.Library) -> None:
        self.kernels, self.original = kernels, original
        attention, experts, shared = original.self_attn, original.mlp.experts, original.mlp.shared_experts
        projections = attention.q_a_proj, attention.q_b_proj, attention.kv_a_proj_with_mqa, attention.o_proj
        self.q_a, self.q_b, self.kv_a, self.out = (self._in_blocks(x.weight) for x in projections)
        self.up_k, self.up_v = attention.kv_b_proj.weight.view(HEADS, -1, LATENT).split(PLAIN, 1)
        self.w_in, self.w_out = self._in_blocks(experts.gate_up_proj), self._in_blocks(experts.down_proj)
        self.shared_in = self._in_blocks(shared.gate_proj.weight, shared.up_proj.weight)
        self.shared_out = self._in_blocks(shared.down_proj.weight)

    def _in_blocks(self, *weights: Any) -> Any:
        """Makes a checkpoint's arrays, and gives `transformers` what they stand for."""
        stored = self.kernels.to_scaled(torch.cat(weights) if len(weights) > 1 else weights[0], block=(128, 128))
        values, scales = (x.view(-1, x.shape[-1]) for x in (stored.values, stored.scales))
        rows = [block for weight in weights for block in weight.view(-1, weight.shape[-1]).split(128)]
        for block, codes, scale in zip(rows, values.split(128), scales, strict=True):
            block.copy_(codes.float() * scale.repeat_interleave(128))
        return stored.mT

    def attend(self, x: Any, cos: Any, sin: Any) -> Any:
        kernels, attention, tables = self.kernels, self.original.self_attn, {"c": cos, "s": sin}
        normed = kernels.to_scaled(self.original.input_layernorm(x))
        q = kernels.to_scaled(attention.q_a_layernorm(kernels.gemm(normed, self.q_a)))
        q = kernels.gemm(q, self.q_b, epilogue=ROPE.format(PLAIN + ROTATED, PLAIN), **tables)
        cache = kernels.gemm(normed, self.kv_a, epilogue=ROPE.format(LATENT + ROTATED, LATENT), **tables)[None]
        latent = attention.kv_a_layernorm(cache[..., :LATENT])

        # K's projection moves to the queries, and V's to the result, so that all the heads share one cache.
        plain, rotated = q.view(len(x), HEADS, -1).transpose(0, 1).split([PLAIN, ROTATED], 2)
        q = torch.cat([kernels.gemm(plain, self.up_k), rotated], 2)
        attended = kernels.attention(q, (latent, cache[..., LATENT:]), latent, causal=True, scale=attention.scaling)
        attended = kernels.gemm(attended, self.up_v.mT).transpose(0, 1).flatten(1)
        return kernels.gemm(kernels.to_scaled(attended), self.out, epilogue="acc + x[m, n]", x=x)

    def __call__(self, x: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
        """For `[tokens, hidden]`. It also gives the router's results."""
        kernels, x = self.kernels, self.attend(x, cos, sin)
        normed = self.original.post_attention_layernorm(x)
        _, weights, chosen = routing = self.original.mlp.gate(normed)
        normed = kernels.to_scaled(normed)
        routed = kernels.moe(normed, self.w_in, self.w_out, chosen, weights)
        hidden = kernels.to_scaled(kernels.gemm(normed, self.shared_in, epilogue="silu(gate) * up"))
        return kernels.gemm(hidden, self.shared_out, epilogue="acc + x[m, n] + y[m, n]", x=x, y=routed), routing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--experts", type=int, default=256, help="fewer take less memory")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.bfloat16)
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": arguments.experts, "vocab_size": 8}
    with torch.device("cuda"):
        model = DeepseekV3Model(DeepseekV3Config(**sizes, attn_implementation="eager")).eval()
        x, positions = torch.randn(arguments.tokens, model.config.hidden_size), torch.arange(arguments.tokens)[None]
    original, results = model.layers[0], []
    got, routing = Layer(original, cutlass_codegen.jit())(x, *(y[0] for y in model.rotary_emb(x.float(), positions)))

    original.mlp.gate.register_forward_hook(lambda *_: routing)  # fp8's rounding would decide near ties otherwise
    original.register_forward_hook(lambda module, given, result: results.append(result[0].float()))
    model(inputs_embeds=x[None])
    print(f"What the layer adds is off by {(got - results[0]).norm() / (results[0] - x).norm():.4f}")


if __name__ == "__main__":
    main()
