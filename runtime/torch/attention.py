"""Our attention, in the form that `transformers` calls."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ..core.errors import ArgumentError
from ..library import Library
from .autocast import autocast
from .ops import Wrapped, wrap

# A model hands its attention every keyword that it does not use itself. These change no result, or the mask has them
# already. Any other is refused, because a new model may mean something by it.
_HARMLESS = {"position_ids", "cache_position", "sliding_window", "use_cache", "deterministic", "seq_idx", "return_dict"}
_HARMLESS |= {"output_attentions", "output_hidden_states", "output_router_logits", "num_items_in_batch"}
_HARMLESS |= {"labels", "shift_labels", "logits_to_keep", "max_length_q", "max_length_k"}
_HARMLESS |= {"token_type_ids", "mm_token_type_ids", "special_tokens_mask", "offset_mapping", "length"}  # a tokenizer's


def register_attention(kernels: Library | Wrapped, name: str = "cutlass_codegen") -> str:
    """Returns the name, for `attn_implementation=` or `model.set_attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    store = wrap(kernels).library._store
    # A bundle may have only the kernels that take a mask as part of their score.
    skips = store.is_jit or any(x.spec.get("mask") for family in store.families for x in store.named(family))
    AttentionInterface.register(name, functools.partial(_attend, wrap(kernels), skips))
    AttentionMaskInterface.register(name, _mask)
    return name


def _attend(
    kernels: Wrapped,
    skips: bool,
    /,
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    position_bias: Any = None,
    indices: Any = None,
    **others: Any,
) -> tuple[Any, None]:
    if unknown := [name for name, x in others.items() if x is not None and name not in _HARMLESS]:
        raise ArgumentError(
            f"{type(module).__name__} passes {', '.join(unknown)} to its attention, which ours cannot honour."
            " Use sdpa or eager for this model."
        )
    causal = attention_mask is None and query.shape[2] > 1 and _is_causal(module, is_causal)
    options: dict[str, Any] = {"score": "s", "scale": scaling, "dropout": dropout or None, "sinks": s_aux}
    if softcap:
        options |= {"score": "cap * tanh(s / cap)", "cap": float(softcap)}
    if position_bias is not None:
        options |= {"score": f"{options['score']} + bias[b, h, i, j]", "bias": _spread(position_bias, query, key)}
    skips = skips and indices is None
    attend = functools.partial(_masked, kernels, autocast(query, key, value), options | {"indices": indices})
    if not torch.compiler.is_compiling() and kernels.library._is_warming():  # another batch may be padded, or not
        padded = query.new_ones((1, 1, 1, key.shape[2]), dtype=torch.bool)
        for mask, alignment in ((None, False), (None, "top_left"), (padded, False)):
            attend(mask, alignment, skips)
        attend(padded, False, skips=False)
    # A mask was left out for torch's own kernel, so its alignment holds. One query has no blocks to skip that would pay
    # for packing its mask.
    return attend(attention_mask, "top_left" if causal else False, skips and query.shape[2] > 1), None


def _spread(x: Any, query: Any, key: Any) -> Any:
    return x[..., : key.shape[2]].expand(*query.shape[:3], key.shape[2])


def _masked(
    kernels: Wrapped, arrays: tuple[Any, ...], shared: dict[str, Any], mask: Any, causal: Any, skips: bool
) -> Any:
    (query, key, _), options = arrays, shared | {"causal": causal}
    if mask is not None and mask.dtype == torch.bool and skips:
        options["mask"] = mask[..., : key.shape[2]]
    elif mask is not None:
        name = "mask" if options["indices"] is None else "shown"  # beside `indices`, `mask` is an option
        masked = "where({1}[b, h, i, j], {0}, -inf)" if mask.dtype == torch.bool else "{0} + {1}[b, h, i, j]"
        options |= {name: _spread(mask, query, key), "score": masked.format(options["score"], name)}
    return kernels.attention(*arrays, out_layout="bshd", **options)


def _is_causal(module: Any, given: bool | None) -> bool:
    """For a call with no mask. Only a model that has been written for SDPA says which of its layers are causal."""
    if _protocol(type(getattr(module, "config", None)), type(module).__module__) == "eager":
        return False
    return bool(getattr(module, "is_causal", True) if given is None else given)


def _mask(*, config: Any = None, **arguments: Any) -> Any:
    from transformers.masking_utils import eager_mask, sdpa_mask

    protocol = _protocol(type(config), "")
    if protocol == "own":
        raise ArgumentError(
            f"a {config.model_type} model computes its attention itself, and would never call ours. Use sdpa or eager."
        )
    if protocol == "eager":
        return eager_mask(config=config, **arguments)
    if getattr(config, "use_bidirectional_attention", False) or getattr(config, "model_type", "") == "umt5":
        arguments["allow_is_causal_skip"] = False  # its layers say that they are not causal
    return sdpa_mask(config=config, **arguments)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _protocol(config: type, source: str) -> str:
    return _find_protocol(config, source)


@functools.cache
def _find_protocol(config: type, source: str) -> str:
    """What the models with this class of config, or else from the module `source`, expect of an attention function.

    `sdpa`: a mask of booleans, or none where a layer's `is_causal` says as much. `eager`: a mask to add, and none only
    where every key is seen. `own`: nothing, since they call none.
    """
    from transformers import PreTrainedModel

    models = [*_subclasses(PreTrainedModel)]
    models = [x for x in models if x.config_class is config] or [x for x in models if x.__module__ == source]
    classes = {x for model in models for x in model.mro()} - {*PreTrainedModel.mro()}
    modules = [sys.modules.get(name) for name in {x.__module__ for x in classes}]
    callers = [module for module in modules if hasattr(module, "ALL_ATTENTION_FUNCTIONS")]
    if models and not callers and not any(model._can_set_attn_implementation() for model in models):
        return "own"
    if callers and not any(map(_knows_is_causal, callers)):
        return "eager"
    return "sdpa" if not models or any(model._supports_sdpa for model in models) else "eager"


def _knows_is_causal(module: Any) -> bool:
    """A module whose source cannot be read, such as a notebook's, is taken at its word."""
    try:
        return "is_causal" in inspect.getsource(module)
    except (OSError, TypeError):
        return True


def _subclasses(base: Any) -> Iterator[Any]:
    for derived in base.__subclasses__():
        yield derived
        yield from _subclasses(derived)
