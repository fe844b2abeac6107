"""What the direct kernels share: those for depthwise convolution and for small groups, which are not products."""

from collections.abc import Iterable
from typing import Any

from cutlass_codegen.runtime.dtypes import FLOATS
from cutlass_codegen.runtime.ops.conv2d import bind
from cutlass_codegen.runtime.product.ports import OperandStride
from cutlass_codegen.runtime.product.spec import Types

from ...abi import Signature
from ...errors import RuleError
from ...product import ports
from ...render import CPP_TYPES
from .config import Config


def refuse_keys(config: Config, kind: str, keys: Iterable[str]) -> None:
    if extra := [key for key in keys if getattr(config, key) != Config.model_fields[key].default]:
        raise RuleError(kind, f"a {kind} kernel has no {extra[0]}. Remove one of the two keys.")


def is_pointwise(types: Types) -> bool:
    """Whether `direct.cuh` can run the epilogue."""
    floats = {types.out, *dict(types.operands).values()} <= {*FLOATS}
    return floats and types.sums == 1 and types.formula.is_pointwise


def add_pointwise(signature: Signature, types: Types) -> dict[str, Any]:
    """Adds the output and the operands, and gives a template what it needs to write the epilogue."""
    signature.add(bind.DirectOutput, element=CPP_TYPES[types.out])
    ports.add_operands(signature, types.formula, dict(types.operands), OperandStride)
    return ports.function_context(types, types.formula) | {"written_as": lambda x, _: ports.function_context(types, x)}
