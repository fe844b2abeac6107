"""Each operation as a custom op, so that `torch.compile` needs no graph break."""

from collections.abc import Sequence
from typing import Any

import torch

from ..dtypes import KNOWN_DTYPES, dtype_name
from ..frameworks.torch import is_recording
from ..ops import OPERATIONS
from ..planning.call import Call
from ..planning.operation import Operation
from ..planning.plan import call_of
from ..planning.views import Layout
from . import registry
from .schemas import Schema

_FAKE = torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor
_HOME = __name__.removesuffix(".torch.custom_ops")
# A vendored copy has its own ops.
NAMESPACE = "cutlass_codegen" if _HOME == "cutlass_codegen.runtime" else _HOME.replace(".", "_")


class CustomOps:
    """An operation's custom ops: `new` returns new results, and `into` writes into the caller's.

    torch cannot compile one that does both. So where a caller gives only some outputs, `rest` allocates the others.
    """

    def __init__(self, op: Operation) -> None:
        self.op, self.schema = op, Schema(op)
        start, define = f"(str library, str kernel, {self.schema.parameters}", torch.library.custom_op
        name = f"{NAMESPACE}::{op.name}"
        self.new = define(name, self.run, mutates_args=(), schema=f"{start}) -> Tensor[]")
        self.new.register_fake(self.allocate)
        schema = f"{start}, Tensor(a!)[] out, str outputs) -> ()"
        self.into = define(f"{name}_into", self._run_into, mutates_args=("out",), schema=schema)
        self.into.register_fake(lambda *arguments: None)
        schema = f"{start}, Tensor[] out, str outputs) -> Tensor[]"
        self.rest = define(f"{name}_rest", self._rest, mutates_args=(), schema=schema)
        self.rest.register_fake(self._rest)

    def run(self, library: str, kernel: str, *flat: Any) -> list[Any]:
        if not self.op.prepares_weights:
            return self._launch(library, kernel, flat, None)
        # Their padding is never written, and a custom op must give the same bytes each time.
        results = [x.zero_() for x in self.allocate(library, kernel, *flat)]
        return self._launch(library, kernel, flat, dict(zip(self.op.outputs, results, strict=True)))

    def allocate(self, library: str, kernel: str, *flat: Any) -> list[Any]:
        return self._rest(library, kernel, *flat, [], "")

    def infer(
        self, library: str, kernel: str, flat: Sequence[Any], outs: Sequence[Any] = (), outputs: str = ""
    ) -> tuple[Call[Any], Any]:
        """The operation's own `infer`, on sizes that may be symbolic."""
        (options, arrays, named, _), op = self.schema.restored(flat, lambda _: 1.0), self.op
        layouts = [_layout(x) if isinstance(x, torch.Tensor) else None for x in (*arrays, *named.values(), *outs)]
        kernels = registry.serve(library, kernel, lambda x: x._store.named(kernel)) if kernel else ()
        names, inputs = (*op.arrays, *named, *outputs.split()), len(layouts) - len(outs)
        checked = op.infer(call := call_of(op, options, names, layouts, inputs, kernel or None, kernels))
        call.check_outputs()
        return call, checked

    def _run_into(self, library: str, kernel: str, *flat: Any) -> None:
        self._launch(library, kernel, flat[:-2], dict(zip(flat[-1].split(), flat[-2], strict=True)))

    def _launch(self, library: str, kernel: str, flat: Sequence[Any], out: Any) -> list[Any]:
        options, arrays, named, sms = self.schema.restored(flat)
        with torch.no_grad():
            call = self.op, kernel or None, options, arrays, None, named, out, None, sms
            out = registry.serve(library, kernel, lambda x: x._call(*call))
        return [out] if isinstance(out, torch.Tensor) else list(out)

    def _rest(self, library: str, kernel: str, *flat: Any) -> list[Any]:
        """The results that are not given."""
        results = self.infer(library, kernel, flat[:-2], *flat[-2:])[0].outputs[len(flat[-2]) :]
        return [flat[0].new_empty_strided(x.shape, x.strides, dtype=torch_dtype(x.dtype)) for x in results]


def _layout(tensor: Any) -> Layout:
    return Layout(tuple(tensor.shape), tuple(tensor.stride()), dtype_name(tensor.dtype), 0, 0)


CUSTOM_OPS = {name: CustomOps(op) for name, op in OPERATIONS.items()}


def is_traced(array: Any) -> bool:
    return bool(torch.compiler.is_compiling() or is_recording() or isinstance(array, _FAKE))


def torch_dtype(name: str) -> Any:
    return getattr(torch, KNOWN_DTYPES[name].array_name)
