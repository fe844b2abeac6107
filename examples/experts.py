"""Checks `moe` against the Mixtral block of transformers, then sends fp32 tokens through two layers of 128 experts."""

import argparse

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import cutlass_codegen as codegen
from cutlass_codegen.bench.timing import microseconds
from cutlass_codegen.runtime import Library


def mixtral(kernels: Library, tokens: int, width: int) -> None:
    config = MixtralConfig(hidden_size=width, intermediate_size=2 * width, num_local_experts=8, num_experts_per_tok=2)
    block = MixtralSparseMoeBlock(config).cuda().eval()
    for parameter in block.parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5)
    x = torch.randn(tokens, width, device="cuda")
    _, weights, experts = block.gate(x)
    ours = kernels.moe(x, block.experts.gate_up_proj.mT, block.experts.down_proj.mT, experts, weights)
    torch.testing.assert_close(ours, block(x[None])[0], rtol=1e-4, atol=1e-4)
    print("moe agrees with Mixtral's block")


def two_layers(kernels: Library, tokens: int, width: int) -> None:
    w_in = torch.randn(128, width, 4 * width, device="cuda") * width**-0.5
    w_out = torch.randn(128, 4 * width, width, device="cuda") * (4 * width) ** -0.5
    x, experts = torch.randn(tokens, width, device="cuda"), torch.randint(128, (tokens,), device="cuda")

    def layers(_: int) -> torch.Tensor:
        return kernels.moe_gemm(kernels.moe_gemm(x, w_in, experts, epilogue="relu(acc)"), w_out, experts)

    y = layers(0)
    for expert in range(128):
        rows = experts == expert
        expected = (x[rows].double() @ w_in[expert].double()).relu() @ w_out[expert].double()
        torch.testing.assert_close(y[rows].double(), expected, rtol=1e-5, atol=1e-5)
    (time,) = microseconds([layers], sets=1, rough_us=2000)
    print(f"two fp32 layers agree with float64, in {time:,.0f} µs: {2 * w_in.nbytes / time / 1e3:,.0f} GB/s of weights")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--width", type=int, default=1024)
    arguments, kernels = parser.parse_args(), codegen.jit()
    torch.manual_seed(0)
    with torch.no_grad():
        mixtral(kernels, arguments.tokens, arguments.width)
        two_layers(kernels, arguments.tokens, arguments.width)


if __name__ == "__main__":
    main()
