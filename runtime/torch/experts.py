"""Our experts, in the form that `transformers` calls."""

import functools
from typing import Any

from ..library import Library
from .autocast import autocast
from .layers import Quantized, beside
from .ops import Wrapped, wrap

# By the name of an activation's class.
_FUNCTIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu", "ReLU": "relu"}
_FUNCTIONS |= dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh")


def register_experts(kernels: Library | Wrapped, name: str = "cutlass_codegen") -> str:
    """Returns the name, for `experts_implementation=` or `model.set_experts_implementation`."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(name, functools.partial(_forward, wrap(kernels)))
    return name


def _forward(kernels: Wrapped, module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    if isinstance(module.down_proj, Quantized):
        x, w_in, w_out = hidden_states, getattr(module, first).quantized, module.down_proj.quantized
    else:
        x, *weights = autocast(hidden_states, getattr(module, first), module.down_proj)
        w_in, w_out = (w if module.is_transposed else w.mT for w in weights)
    function = _FUNCTIONS.get(type(getattr(module, "act_fn", None)).__name__)
    usual = not module.has_gate or type(module)._apply_gate.__name__ == "_default_apply_gate"
    if function and usual and not module.has_bias:
        activation = f"{function}(gate) * up" if module.has_gate else f"{function}(acc)"
        return kernels.moe(x, w_in, w_out, top_k_index, top_k_weights, activation=activation).to(hidden_states.dtype)

    def multiply(x: Any, w: Any, experts: Any, name: str) -> Any:
        bias = {"epilogue": "acc + bias[e, n]", "bias": getattr(module, f"{name}_bias")} if module.has_bias else {}
        return kernels.moe_gemm(beside(kernels, x, w), w, experts, out_dtype=x.dtype, **bias)

    # The model's own code comes between the two products.
    hidden = multiply(x, w_in, top_k_index, first).flatten(0, 1)
    hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
    each = multiply(hidden.to(x.dtype), w_out, top_k_index.flatten(), "down_proj").unflatten(0, top_k_index.shape)
    return (each * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
