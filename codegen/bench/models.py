"""The `models` suite: whole models, unchanged and with random weights, under our backend and under Inductor."""

import copy
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..backend import compile_graph
from ..commands.common import require
from ..errors import CheckError
from . import timing
from .report import Result

SUITE = "models"
_LAYERS = 4  # of a language model
_SEQUENCES, _CACHED = 32, 1023  # in decoding
_PEER_MODE = "max-autotune-no-cudagraphs"  # both sides are timed in our own graphs

Made = tuple[Any, Any]  # a model, and its input


class Workload(NamedTuple):
    label: str
    make: Callable[[], Made]
    trains: bool = False
    keywords: Callable[[Any], Callable[[], dict[str, Any]]] = lambda model: dict  # prepares those of each call


def _transformer(kind: str, shape: Sequence[int], **keys: Any) -> Made:
    import transformers

    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **keys))
    if len(shape) == 2:
        return model, torch.randint(1000, shape)
    return model.get_encoder(), torch.randn(shape)


def _cached(model: Any) -> Callable[[], dict[str, Any]]:
    """A static cache with room for one more token, which each call decodes again."""
    import transformers

    cache, draw = transformers.StaticCache(model.config, _CACHED + 1), torch.Generator("cuda").manual_seed(0)
    for layer in range(_LAYERS):
        keys, values = torch.randn(2, _SEQUENCES, 8, _CACHED, 128, generator=draw, device="cuda").to(model.dtype)
        cache.update(keys, values, layer)

    def rewound() -> dict[str, Any]:
        for layer in cache.layers:
            layer.cumulative_length.fill_(_CACHED)
        return {"past_key_values": cache, "use_cache": True}

    return rewound


def _vision(name: str) -> Made:
    import timm

    model = timm.create_model(name).to(memory_format=torch.channels_last)
    return model, torch.randn(64, 3, 224, 224).contiguous(memory_format=torch.channels_last)


_LLAMA = {"num_hidden_layers": _LAYERS, "intermediate_size": 14336, "num_key_value_heads": 8, "use_cache": False}
_QWEN = {"num_hidden_layers": _LAYERS, "head_dim": 128, "use_cache": False}  # its config's defaults are the rest
_WHISPER = {"d_model": 1280, "encoder_layers": 32, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120}
_WHISPER |= {"decoder_layers": 1, "decoder_attention_heads": 20, "num_mel_bins": 128}
_TRAINED = (
    Workload("Llama-3-8B, 4096 tokens", functools.partial(_transformer, "llama", (1, 4096), **_LLAMA)),
    Workload("ViT-B/16, batch 64", functools.partial(_vision, "vit_base_patch16_224")),
    Workload("ResNet-50, batch 64", functools.partial(_vision, "resnet50")),
)
WORKLOADS = (
    *_TRAINED,
    Workload(
        "Llama-3-8B, decoding 32", functools.partial(_transformer, "llama", (_SEQUENCES, 1), **_LLAMA), keywords=_cached
    ),
    Workload("Qwen3-30B-A3B, 2048 tokens", functools.partial(_transformer, "qwen3_moe", (1, 2048), **_QWEN)),
    Workload("BERT-base, batch 64 of 128", functools.partial(_transformer, "bert", (64, 128))),
    Workload("ConvNeXt-T, batch 64", functools.partial(_vision, "convnext_tiny")),
    Workload(
        "Whisper-large's encoder, batch 8", functools.partial(_transformer, "whisper", (8, 128, 3000), **_WHISPER)
    ),
    *(x._replace(label=f"{x.label}, training", trains=True) for x in _TRAINED),
)


def measure(back_to_back: bool = False) -> Iterator[Result]:
    require("transformers")
    require("timm")
    return map(race, WORKLOADS)


def race(workload: Workload, peer_mode: str = _PEER_MODE) -> Result:
    torch._dynamo.reset()
    with torch.device("cuda"):
        exact, x = workload.make()
    model = copy.deepcopy(exact.train(workload.trains)).bfloat16()
    narrow, mode = x.bfloat16() if x.is_floating_point() else x, "default" if workload.trains else peer_mode

    def step(forward: Any, x: Any, keywords: Callable[[], dict[str, Any]], _: int = 0) -> Any:
        with torch.set_grad_enabled(workload.trains):
            out = forward(x, **keywords())
            out = out if isinstance(out, torch.Tensor) else out[0]
            if workload.trains:
                torch.autograd.grad(out, [*forward.parameters()], out.detach(), allow_unused=True)
        return out.detach().float()

    expected = step(exact, x, workload.keywords(exact))
    del exact
    calls, seconds, errors = [], [], []
    for forward in (torch.compile(model, backend=compile_graph), torch.compile(model, mode=mode), model):
        calls.append(functools.partial(step, forward, narrow, workload.keywords(model)))
        start = time.perf_counter()
        errors.append(float((calls[-1]() - expected).norm()))
        seconds.append(time.perf_counter() - start)
    if not errors[0] <= 2 * errors[2]:
        raise CheckError(
            f"{workload.label}: its error is {errors[0] / errors[2]:.1f} times eager torch's. It was not timed."
        )
    us, peer_us = timing.microseconds(calls[:2], sets=1, rough_us=1e4, rounds=6, back_to_back=True)
    notes = f"{errors[0] / errors[2]:.2f} of eager's error; first call {seconds[0]:.0f} s, against {seconds[1]:.0f}"
    return Result(
        SUITE, workload.label, notes, us, f"torch.compile, {mode.removesuffix('-no-cudagraphs')}", peer_us, unit="ms"
    )
