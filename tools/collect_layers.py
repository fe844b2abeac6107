"""Writes each operation's `layers.yaml`: the distinct products, convolutions and attention of public models.

The models run on torch's meta device, so this needs no weights and no GPU. It needs torchvision, transformers and
diffusers.
"""

import functools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import torchvision
import transformers
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

OPERATIONS = Path(__file__).parents[1] / "codegen" / "ops"
COLUMNS = {
    "gemm": "M, N, K",
    "conv2d": "batch, height, width, channels, filters, filter size, stride, groups, padding",
    "attention": "batch, heads, queries, keys, head size, query heads for each head of K and V, causal",
}
OWN_KEYS = {"conv2d": ["  kind: plain"]}
CACHED_KEYS = 4096  # of each sequence that is being decoded
LARGEST_HEAD = 256  # that we run. The VAE has one head of 512.
UNMASKED = "sdpa_without_a_mask"  # Under a name of its own, SDPA is given no mask, and so sees grouped heads.


class Layer(NamedTuple):
    operation: str
    shape: tuple[object, ...]


class Recorder(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if read := READERS.get(function):
            self.layers.extend(read(*args, **kwargs or {}))
        return function(*args, **kwargs or {})


def _linear(x: Any, w: Any, bias: Any = None) -> Iterator[Layer]:
    yield Layer("gemm", (math.prod(x.shape[:-1]), *w.shape))


def _conv2d(x: Any, w: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Iterator[Layer]:
    if len({*stride}) > 1 or {*dilation} != {1}:
        raise ValueError(f"the suite has no column for a stride of {stride} with a dilation of {dilation}.")
    batch, channels, height, width = x.shape
    size, padding = (pair[0] if pair[0] == pair[1] else (*pair,) for pair in (w.shape[2:], padding))
    yield Layer("conv2d", (batch, height, width, channels, len(w), size, stride[0], groups, padding))


def _conv1d(x: Any, w: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Iterator[Layer]:
    return _conv2d(x.unsqueeze(2), w.unsqueeze(2), bias, stride, (0, *padding), dilation, groups)


def _attention(q: Any, k: Any, v: Any, is_causal: bool = False, **_: Any) -> Iterator[Layer]:
    batch, heads, queries, size = q.shape
    if size <= LARGEST_HEAD:
        yield Layer("attention", (batch, heads, queries, k.shape[2], size, heads // k.shape[1], is_causal))


READERS: dict[Any, Callable[..., Iterator[Layer]]] = {
    functional.linear: _linear,
    functional.conv2d: _conv2d,
    functional.conv1d: _conv1d,
    functional.scaled_dot_product_attention: _attention,
}

Calls = Iterator[Callable[[], object]]  # of a model. Only what happens inside them is recorded.


def _images(make: Callable[[], Any]) -> Calls:
    with torch.device("cpu"):  # RegNet works out its widths in tensors
        model = make().eval().to("meta")
    for batch in (1, 64):
        yield functools.partial(model, torch.empty(batch, 3, 224, 224))


def _transformer(config: Any, kind: Any = transformers.AutoModel) -> Any:
    return kind.from_config(config, attn_implementation=UNMASKED).eval()


def _tokens(*shape: int) -> Any:
    return torch.zeros(shape, dtype=torch.int64)


def _bert() -> Calls:
    model = _transformer(transformers.BertConfig())
    for batch in (1, 64):
        yield functools.partial(model, _tokens(batch, 128))


def _whisper() -> Calls:
    sizes = {"d_model": 1280, "encoder_attention_heads": 20, "decoder_attention_heads": 20, "encoder_ffn_dim": 5120}
    model = _transformer(transformers.WhisperConfig(num_mel_bins=128, **sizes))
    yield functools.partial(model.encoder, torch.empty(8, 128, 3000))


def _unet() -> Calls:
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    conditions = {"text_embeds": torch.empty(2, 1280), "time_ids": torch.empty(2, 6)}
    arrays = torch.empty(2, 4, 128, 128), torch.empty(2), torch.empty(2, 77, 2048)
    yield functools.partial(model, *arrays, added_cond_kwargs=conditions)


def _vae() -> Calls:
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    model = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
    yield functools.partial(model.decode, torch.empty(1, 4, 128, 128))


def _language(kind: Any, width: int, inner: int, heads: int, kv_heads: int, vocabulary: int, **more: int) -> Calls:
    """Decoding for 1 and 32 sequences, and prompts of 512 and 4096 tokens."""
    config = kind(
        num_hidden_layers=1,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        **more,
    )
    model = _transformer(config, transformers.AutoModelForCausalLM)
    for batch in (1, 32):
        cache = model(_tokens(batch, CACHED_KEYS - 1)).past_key_values
        yield functools.partial(model, _tokens(batch, 1), past_key_values=cache)
    for length in (512, 4096):
        yield functools.partial(model, _tokens(1, length))


MODELS: dict[str, Calls] = {
    "ResNet-50": _images(torchvision.models.resnet50),
    "ResNeXt-50": _images(torchvision.models.resnext50_32x4d),
    "RegNetY-1.6GF": _images(torchvision.models.regnet_y_1_6gf),
    "ConvNeXt-T": _images(torchvision.models.convnext_tiny),
    "EfficientNet-B0": _images(torchvision.models.efficientnet_b0),
    "MobileNetV3-Large": _images(torchvision.models.mobilenet_v3_large),
    "ViT-B/16": _images(lambda: _transformer(transformers.ViTConfig())),
    "BERT-base": _bert(),
    "Whisper-large-v3": _whisper(),
    "SDXL-UNet": _unet(),
    "SDXL-VAE": _vae(),
    "Llama-3-8B": _language(transformers.LlamaConfig, 4096, 14336, 32, 8, 128256),
    "Qwen2.5-7B": _language(transformers.Qwen2Config, 3584, 18944, 28, 4, 152064),
    "Gemma-2-9B": _language(transformers.Gemma2Config, 3584, 14336, 16, 8, 256000, head_dim=256),
}


def collect() -> dict[Layer, str]:
    """Each distinct layer, with the first model that has it."""
    transformers.AttentionInterface.register(UNMASKED, sdpa_attention_forward)
    found: dict[Layer, str] = {}
    for name, calls in MODELS.items():
        with torch.device("meta"), torch.no_grad():
            for call in calls:
                with Recorder() as recorder:
                    call()
                found |= {layer: name for layer in recorder.layers if layer not in found}
    return found


def main() -> None:
    found = collect()
    for operation, columns in COLUMNS.items():
        lines = ["# Written by tools/collect_layers.py.", f"# A shape is [{columns}]."]
        for model in MODELS:
            shapes = [x.shape for x, first in found.items() if (x.operation, first) == (operation, model)]
            lines += [f"- model: {model}", *OWN_KEYS.get(operation, ()), "  shapes:"] * bool(shapes)
            lines += (f"    - {json.dumps(shape)}" for shape in shapes)
        (OPERATIONS / operation / "layers.yaml").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
