"""Loads a quantized checkpoint into a `transformers` model, whose own loader takes all but the quantized matrices."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...core.errors import WeightFileError
from ...library import Library
from ..experts import register_experts
from ..layers import Quantized
from ..ops import Wrapped, wrap
from ..swapping import THEIRS, move
from .stored import Checkpoint

_JOINS = ("MergeModulelist", "Concatenate")  # the steps by which `transformers` makes experts of their matrices


class _Source(NamedTuple):
    stems: list[list[str]]  # by expert, and then along N
    stacks: bool
    shape: tuple[int, ...]  # that the model has for it, as [..., K, N]


def load_checkpoint(
    folder: str | os.PathLike[str],
    kernels: Library | Wrapped,
    *,
    device: Any = "cuda",
    dtype: Any = None,
    **options: Any,
) -> Any:
    """The model of an AWQ, GPTQ, fp8 or MXFP4 folder, frozen. No quantized matrix is ever held in 16 bits.

    `options` go to `from_pretrained`.
    """
    import transformers

    wrapped, folder = wrap(kernels), Path(folder).expanduser()
    if not (folder / "config.json").is_file():
        raise WeightFileError(f"{folder} has no config.json. Give the folder that a model was saved or downloaded to.")
    config = transformers.AutoConfig.from_pretrained(folder)
    found = [vars(x).pop("quantization_config", None) for x in (config, config.get_text_config())]
    if not any(found):
        raise WeightFileError(f"{folder}/config.json has no quantization_config. Use from_pretrained, and then swap.")
    if not (kind := getattr(transformers, (config.architectures or [""])[0], None)):
        raise WeightFileError(f"{folder} has the architectures {config.architectures}, which transformers lacks.")
    checkpoint, sources = Checkpoint(folder, found[0] or found[1]), dict[str, _Source]()
    usual = torch.float16 if checkpoint.method in ("awq", "gptq") else torch.bfloat16
    dtype = dtype or (config.dtype if config.dtype in (torch.float16, torch.bfloat16) else usual)

    def hollow(model: Any, *arguments: Any, **keywords: Any) -> None:
        kind.__init__(model, *arguments, **keywords)
        sources.update(_take_out(model, checkpoint.stems))

    without_matrices: Any = type(kind.__name__, (kind,), {"__init__": hollow, "__module__": kind.__module__})
    model, report = without_matrices.from_pretrained(
        folder, config=config, dtype=dtype, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise WeightFileError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    model.__class__ = kind
    model.requires_grad_(False).to(device)
    for name, source in sources.items():
        weight = checkpoint.matrices(source.stems, source.stacks, device, dtype)
        if weight.shape != source.shape:
            raise WeightFileError(
                f"{name} is {list(weight.shape)} in {folder}, and {list(source.shape)} by its config."
            )
        _put_in(model, name, weight, wrapped)
    if any(not name.endswith(".weight") for name in sources):
        model.set_experts_implementation(register_experts(wrapped))
    return model


def _take_out(model: Any, stems: Sequence[str]) -> dict[str, _Source]:
    """Leaves the model without the parameters that these matrices make up, and has it ignore their tensors."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    steps, state = get_model_conversion_mapping(model), model.state_dict()
    renamings, converters = (
        [x for x in steps if isinstance(x, y)] for y in (loading.WeightRenaming, loading.WeightConverter)
    )
    places: dict[str, dict[int, dict[int, str]]] = {}
    stacked, owners = set[str](), set[str]()
    for stem, key in ((x, y) for x in stems for y in (x, f"{x}.weight")):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            continue
        expert = column = 0
        if pattern:
            converter = next(x for x in converters if pattern in x.source_patterns)
            if not {type(x).__name__ for x in converter.operations} <= {*_JOINS}:
                raise WeightFileError(f"{stem} is quantized, and transformers would rearrange it.")
            expert, column = int(re.findall(r"\.(\d+)\.", stem)[-1]), converter.source_patterns.index(pattern)
            stacked.add(name)
        places.setdefault(name, {}).setdefault(expert, {})[column] = stem
        owners.add(name.rpartition(".")[0])
    ignored = {rf"^{re.escape(x)}\." for x in owners}
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ignored}
    return {
        name: _Source(
            [[row[x] for x in sorted(row)] for _, row in sorted(rows.items())], name in stacked, _drop(model, name)
        )
        for name, rows in places.items()
    }


def _drop(model: Any, name: str) -> tuple[int, ...]:
    """Returns the parameter's shape, as `[..., K, N]`."""
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    kind, parameter = type(module), getattr(module, own)
    if not (hasattr(module, "is_transposed") or ((kind.__module__, kind.__name__) in THEIRS and parameter.ndim == 2)):
        raise WeightFileError(f"{name} is quantized, and belongs to a {kind.__name__}, which is no linear layer.")
    setattr(module, own, None)
    module._is_hf_initialized = True
    turned = getattr(module, "is_transposed", not isinstance(module, torch.nn.Linear))
    return tuple((parameter if turned else parameter.mT).shape)


def _put_in(model: Any, name: str, weight: Any, kernels: Wrapped) -> None:
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    if own == "weight":
        move(module, kernels, weight)
    else:
        delattr(module, own)
        module.add_module(own, holder := Quantized())
        holder.quantized = weight
