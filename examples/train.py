"""Trains a small transformer and a small ResNet on our kernels and on torch's, and compares their losses."""

import argparse
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import codegen
from cutlass_codegen.runtime.torch import Wrapped, linear_cross_entropy, swap, wrap

WORDS, WIDTH, HEADS, CLASSES = 256, 128, 4, 10
HALF = torch.bfloat16


class Layer(nn.Module):  # type: ignore[misc]
    """Without kernels it is torch's. With them, it is four products and one attention."""

    def __init__(self) -> None:
        super().__init__()
        shapes = (3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)
        self.weights = nn.ParameterList(torch.randn(shape) * 0.5 / shape[1] ** 0.5 for shape in shapes)

    def forward(self, x: Any, kernels: Wrapped | None) -> Any:
        qkv, out, gate_up, down = (w.to(HALF).T for w in self.weights)
        multiply = kernels.gemm if kernels else torch.matmul
        q, k, v = multiply(_normed(x), qkv).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if kernels:
            mixed = kernels.attention(q, k, v, causal=True, out_layout="bshd").flatten(2)
            x = kernels.gemm(mixed, out, epilogue="acc + skip[m, n]", skip=x)
            hidden = kernels.gemm(_normed(x), gate_up, epilogue="silu(gate) * up")
            return kernels.gemm(hidden, down, epilogue="acc + skip[m, n]", skip=x)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2) @ out
        gate, up = (_normed(x) @ gate_up).chunk(2, -1)
        return x + (functional.silu(gate) * up) @ down


class Transformer(nn.Module):  # type: ignore[misc]
    kernels: Wrapped | None = None

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.layers = nn.ModuleList(Layer() for _ in range(2))

    def forward(self, words: Any, following: Any) -> Any:
        x, head = self.embedding(words).to(HALF), self.head.weight.to(HALF)
        for layer in self.layers:
            x = layer(x, self.kernels)
        if self.kernels:
            return linear_cross_entropy(self.kernels, _normed(x), head, following)
        return functional.cross_entropy((_normed(x) @ head.T).float().flatten(0, 1), following.flatten())


class Block(nn.Module):  # type: ignore[misc]
    """It halves the image, and doubles the channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (
            _convolution(channels, 2 * channels, 3, 2),
            _convolution(2 * channels, 2 * channels, 3),
        )
        self.shortcut = _convolution(channels, 2 * channels, 1, 2)

    def forward(self, x: Any) -> Any:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class ResNet(nn.Module):  # type: ignore[misc]
    """`swap` moves it onto our kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = (
            nn.Sequential(_convolution(3, 16, 3), nn.ReLU(), Block(16), Block(32)),
            nn.Linear(64, CLASSES),
        )

    def forward(self, images: Any, classes: Any) -> Any:
        with torch.autocast(images.device.type, HALF):
            return functional.cross_entropy(self.head(self.body(images).mean((2, 3))), classes)


def _normed(x: Any) -> Any:
    return functional.rms_norm(x, (WIDTH,))


def _convolution(channels: int, filters: int, size: int, stride: int = 1) -> Any:
    return nn.Sequential(nn.Conv2d(channels, filters, size, stride, size // 2, bias=False), nn.BatchNorm2d(filters))


def sentences() -> Iterator[tuple[Any, Any]]:
    """Each word is followed by one of its own four."""
    followers = torch.randint(WORDS, (WORDS, 4))
    while True:
        words = [torch.randint(WORDS, (16,))]
        for picks in torch.randint(4, (64, 16)):
            words.append(followers[words[-1], picks])
        yield torch.stack(words[:-1], 1), torch.stack(words[1:], 1)


def pictures() -> Iterator[tuple[Any, Any]]:
    """Each class is a faint texture, under noise."""
    textures = torch.randn(CLASSES, 3, 4, 4).repeat(1, 1, 4, 4)
    while True:
        classes = torch.randint(CLASSES, (64,))
        images = 0.15 * textures[classes] + torch.randn(64, 3, 16, 16)
        yield images.contiguous(memory_format=torch.channels_last), classes


def train(model: Any, batches: Callable[[], Iterator[Any]], steps: int) -> Any:
    torch.manual_seed(1)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-3), []
    for _, batch in zip(range(steps), batches(), strict=False):
        optimizer.zero_grad()
        (loss := model(*batch)).backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def compare(kernels: Wrapped, steps: int) -> Iterator[tuple[str, Any, Any]]:
    """Each model's name, our losses and torch's."""
    torch.manual_seed(0)
    for original, batches in ((Transformer(), sentences), (ResNet(), pictures)):
        model = copy.deepcopy(original)
        if isinstance(model, Transformer):
            model.kernels = kernels
        else:
            swap(model, kernels)
        yield type(model).__name__, train(model, batches, steps), train(original, batches, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    with torch.device("cuda"):
        for name, ours, theirs in compare(wrap(codegen.jit()), parser.parse_args().steps):
            print(
                f"{name}: the loss went from {ours[0]:.3f} to {ours[-1]:.3f}, and torch's from {theirs[0]:.3f} to"
                f" {theirs[-1]:.3f}; they differed by {(ours - theirs).abs().mean():.4f} in the mean"
            )


if __name__ == "__main__":
    main()
