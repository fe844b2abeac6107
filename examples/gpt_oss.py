"""Runs a layer of gpt-oss-20b's true size, with random weights, beside `transformers`' own module in fp32.

Its attention has sinks and a window. Its experts are MXFP4, with an interleaved gate and a bias on each product.
"""

import argparse
import functools
from typing import Any

import torch
from transformers import GptOssConfig, GptOssModel
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import cutlass_codegen
from cutlass_codegen import runtime

HEADS, KV_HEADS, HEAD_DIM, EXPERTS, TOP = 64, 8, 64, 32, 4
ROPE = """
x = acc + bias[n]
where(n < 4608, x * c[m, n % 32] + rotate_half(x, 64) * s[m, n % 32], x)
"""
ACTIVATION = """
g = min(acc[2 * n] + bias_gate[e, n], 7)
g * sigmoid(1.702 * g) * (clamp(acc[2 * n + 1] + bias_up[e, n], -7, 7) + 1)
"""


def random_mxfp4(parameter: Any) -> runtime.QuantizedWeight:
    """Draws a checkpoint's arrays, and gives `transformers` what its own loader makes of them."""
    experts, k, n = parameter.shape
    draw = functools.partial(torch.randint, dtype=torch.uint8, device="cuda")
    blocks, scales = draw(256, (experts, n, k // 32, 16)), draw(118, 122, (experts, n, k // 32))
    parameter.copy_(convert_moe_packed_tensors(blocks, scales))
    return runtime.QuantizedWeight.from_mxfp4(blocks, scales)


class Layer:
    def __init__(self, original: Any, kernels: runtime.Library) -> None:
        attention, mlp = original.self_attn, original.mlp
        joined = attention.q_proj, attention.k_proj, attention.v_proj
        self.kernels, self.attention, self.mlp = kernels, attention, mlp
        self.norms = original.input_layernorm, original.post_attention_layernorm
        self.qkv, self.qkv_bias = torch.cat([x.weight for x in joined]).bfloat16(), torch.cat([x.bias for x in joined])
        self.out, self.router = attention.o_proj.weight.bfloat16(), mlp.router.weight.bfloat16()
        self.w_in, self.w_out = random_mxfp4(mlp.experts.gate_up_proj), random_mxfp4(mlp.experts.down_proj)

    def __call__(self, x: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
        """For `[tokens, hidden]`. It also gives each token's experts."""
        kernels, attention, experts = self.kernels, self.attention, self.mlp.experts
        qkv = kernels.gemm(self.norms[0](x), self.qkv.T, epilogue=ROPE, bias=self.qkv_bias, c=cos, s=sin)
        q, k, v = qkv.view(1, len(x), -1, HEAD_DIM).split([HEADS, KV_HEADS, KV_HEADS], 2)
        reach = {"causal": True, "window": attention.sliding_window - 1}
        attended = kernels.attention(q, k, v, layout="bshd", sinks=attention.sinks, **reach).view(len(x), -1)
        x = kernels.gemm(attended, self.out.T, epilogue="acc + bias[n] + x[m, n]", bias=attention.o_proj.bias, x=x)

        normed = self.norms[1](x)
        logits = kernels.gemm(normed, self.router.T, epilogue="acc + b[n]", b=self.mlp.router.bias, out_dtype="fp32")
        top, chosen = logits.topk(TOP)
        biases = {"bias_gate": experts.gate_up_proj_bias[:, ::2], "bias_up": experts.gate_up_proj_bias[:, 1::2]}
        options = {"activation": ACTIVATION, "output": "acc + bias[e, n]", "bias": experts.down_proj_bias, **biases}
        return x + kernels.moe(normed, self.w_in, self.w_out, chosen, top.softmax(-1), **options), chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    tokens = parser.parse_args().tokens
    torch.set_grad_enabled(False)
    config = GptOssConfig(num_hidden_layers=1, num_local_experts=EXPERTS, vocab_size=8, attn_implementation="eager")
    with torch.device("cuda"):
        model = GptOssModel(config).eval()
        for name, parameter in model.named_parameters():
            if name.endswith(("bias", "sinks")):
                parameter.normal_(std=2 if name.endswith("sinks") else 0.3)
        x, positions = torch.randn(tokens, config.hidden_size).bfloat16(), torch.arange(tokens)[None]
    original, routed = model.layers[0], []
    got, chosen = Layer(original, cutlass_codegen.jit())(x, *(y[0] for y in model.rotary_emb(x.float(), positions)))

    original.mlp.router.register_forward_hook(lambda module, given, results: routed.append(results[-1]))
    original.register_forward_hook(lambda module, given, result: routed.append(result[0]))
    model(inputs_embeds=x[None].float())
    theirs, expected = routed
    same = (chosen.sort().values == theirs.sort().values).all(-1)  # rounding decides a near tie between experts
    error = (got - expected)[same].norm() / (expected - x)[same].norm()
    print(f"{same.float().mean():.0%} of the tokens go to the same experts. What the layer adds is off by {error:.4f}")


if __name__ == "__main__":
    main()
