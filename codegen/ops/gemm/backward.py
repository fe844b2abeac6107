"""The products that give the gradients of A and B, as `runtime/torch/backward/gemm.py` calls them."""

from collections.abc import Iterator

from cutlass_codegen.runtime.product import derivatives
from cutlass_codegen.runtime.product.spec import types_of

from ...config.backward import Companion
from ...render import Design
from .config import Config

_TURNED = {"row": "col", "col": "row"}


def products(config: Config, design: Design) -> Iterator[Companion]:
    """Each gradient is laid out as its matrix is. That of a column-major one is computed as its transpose."""
    form, (a, b) = types_of(design.kernel).format, map(config.orders().__getitem__, "ab")
    plain = {"op": "gemm", "dtype": dict.fromkeys("ab", form.a.dtype), "precision": form.precision}

    def product(suffix: str, orders: tuple[str, str], axes: str) -> Companion:
        turned = [*zip("mnk", axes, strict=True)]
        shapes = tuple(x.model_copy(update={new: getattr(x, old) for new, old in turned}) for x in config.shapes)
        return Companion(suffix, plain | {"shapes": shapes}, [{"layout": dict(zip("ab", orders, strict=True))}])

    if form.quantized:
        keys = {"op": "gemm", "dtype": {"a": form.a.dtype, "b": form.b.dtype}, "group_size": form.b.block}
        yield Companion("identity", plain | {"epilogue": derivatives.IDENTITY})
        yield Companion("dequantize", keys)
        b = "row"
    yield product("da", ("row", _TURNED[b]), "mkn") if a == "row" else product("da", (b, "col"), "kmn")
    if not form.quantized:
        yield product("db", (_TURNED[a], "row"), "knm") if b == "row" else product("db", ("col", a), "nkm")
