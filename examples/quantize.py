"""Quantizes the linear layers of a pretrained language model, and reports what that costs and what it gains."""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cutlass_codegen as codegen
from cutlass_codegen.bench.timing import microseconds
from cutlass_codegen.runtime import Library, QuantizedWeight


def linear(kernels: Library, weight: QuantizedWeight, bias: Any, x: Any) -> Any:
    return kernels.gemm(x, weight) if bias is None else kernels.gemm(x, weight, epilogue="acc + bias[n]", bias=bias)


def report(name: str, model: Any, layers: list[Any], tokens: Any, size: int, baseline: Any) -> None:
    """The time is that of one token through every linear layer, whose weights together must not fit in L2."""
    result = model(tokens, labels=tokens)
    ours, theirs = (logits[0].float().log_softmax(-1) for logits in (result.logits, baseline))
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    rows = [torch.randn(1, layer.in_features, dtype=model.dtype, device="cuda") for layer in layers]
    (time,) = microseconds([lambda _: [layer(x) for layer, x in zip(layers, rows, strict=True)]], sets=1, rough_us=1000)
    print(
        f"{name}: {size / 1e6:,.0f} MB, perplexity {result.loss.exp():.2f}, KL divergence {divergence:.4f},"
        f" {time:,.0f} µs a token in {len(layers)} linear layers"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the Hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(argparse.__file__), help="its first 1,024 tokens are scored")
    parser.add_argument("--group-size", type=int, default=64)
    arguments, kernels = parser.parse_args(), codegen.jit()
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).cuda().eval()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(
        arguments.text.read_text(), truncation=True, max_length=1024, return_tensors="pt"
    ).input_ids.cuda()
    layers = [x for x in model.base_model.modules() if isinstance(x, torch.nn.Linear)]  # all but the head
    baseline = model(tokens).logits
    report("bf16", model, layers, tokens, sum(layer.weight.nbytes for layer in layers), baseline)
    for bits in (8, 4):
        weights = [kernels.quantize(layer.weight.T, bits=bits, group_size=arguments.group_size) for layer in layers]
        for layer, weight in zip(layers, weights, strict=True):
            layer.forward = functools.partial(linear, kernels, weight, layer.bias)
        report(f"int{bits}", model, layers, tokens, sum(weight.nbytes for weight in weights), baseline)


if __name__ == "__main__":
    main()
