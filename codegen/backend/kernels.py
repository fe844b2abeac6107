"""Finds which kernels a graph's calls will take, compiles them together, and saves them."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from ruamel.yaml import YAML
from torch.utils._pytree import tree_map

from cutlass_codegen.runtime import Library
from cutlass_codegen.runtime.core import driver
from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.core.files import write_atomically
from cutlass_codegen.runtime.core.manifest import Kernel
from cutlass_codegen.runtime.planning.operation import Operation
from cutlass_codegen.runtime.planning.planner import Planner
from cutlass_codegen.runtime.torch import wrap
from cutlass_codegen.runtime.torch.custom_ops import CUSTOM_OPS, NAMESPACE, CustomOps
from cutlass_codegen.runtime.torch.schemas import Arguments

from ..ops import OPERATIONS


class LeftError(Exception):
    """Says why a layer is left to Inductor."""


class Kernels:
    def __init__(self, library: Library, folder: Path | None = None) -> None:
        self.library, self.wrapped, self._folder = library, wrap(library), folder
        self._used: dict[Kernel, None] = {}

    def device_of(self, tensor: Any) -> Device:
        if not tensor.is_cuda:
            raise LeftError(f"it is on the {tensor.device.type}")
        return driver.device(tensor.device.index)

    def plan(self, method: str, *arrays: Any, **options: Any) -> None:
        """Raises if no kernel would serve this call."""
        device = self.device_of(arrays[0])

        def rehearse(
            op: Operation, _: None, own: Any, arrays: Any, __: None, named: dict[str, Any], *rest: Any
        ) -> None:
            self._plan(
                CUSTOM_OPS[op.name],
                device,
                "",
                CUSTOM_OPS[op.name].schema.flattened(Arguments(own, arrays, named, None)),
            )

        with torch.utils._python_dispatch._disable_current_modes():
            arrays, options = tree_map(as_traced, (arrays, options))
            wrapped = self.wrapped._variant("")
            vars(wrapped).update(_call=rehearse, _name=None)
            getattr(wrapped, method)(*arrays, **options)

    def plans(self, nodes: Iterable[Any]) -> list[Planner]:
        """For each of our own calls among them, at the sizes that it was traced with."""
        found = []
        for node in nodes:
            namespace, _, name = getattr(node.target, "_name", "").partition("::")
            custom = CUSTOM_OPS.get(base := name.removesuffix("_training"))
            if namespace != NAMESPACE or not custom or node.args[0] != self.wrapped._key:
                continue
            arguments = torch.fx.node.map_arg(node.args[: len(node.args) - (base != name)], lambda x: x.meta["val"])
            device = self.device_of(arguments[2])
            with torch.utils._python_dispatch._disable_current_modes():
                _, kernel, *flat = tree_map(as_traced, arguments)
                found.append(self._plan(custom, device, kernel, flat))
        return found

    def prepare(self, plans: Iterable[Planner]) -> None:
        wanted = {(launch.kernel, plan.device): None for plan in plans for launch in plan.launches}
        if missing := {kernel for kernel, _ in wanted if not self.library._store.has_binary(kernel)}:
            self.library._store.compile_all(missing)
        self._used |= {kernel: None for kernel, _ in wanted}
        if self._folder:
            for kernel in self._used:
                self.library._store.binary(kernel)
            self.library.save(self._folder)
            write_atomically(self._folder / "tiles.yaml", config_of(x for x in self._used if not x.is_helper).encode())

    def _plan(self, custom: CustomOps, device: Device, kernel: str, flat: Sequence[Any]) -> Planner:
        planner = Planner(self.library._store, device, device.sms, kernel or None, may_load=False)
        if chosen := custom.op.choose(planner, custom.infer(self.wrapped._key, kernel, flat)[1]):
            custom.op.bind(planner, chosen)
        return planner


def config_of(kernels: Iterable[Kernel]) -> str:
    def entry(kernel: Kernel) -> dict[str, Any]:
        keys = OPERATIONS[kernel.op].config.model_fields
        own = {key: x for key, x in kernel.spec.items() if key in keys and (x or key in ("stages", "chained"))}
        return {"name": kernel.name, "op": kernel.op, "arch": kernel.arch, **own}

    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output, yaml.width = False, 120  # type: ignore[assignment]
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump({"kernels": [*map(entry, kernels)]}, text)
    return f"# The kernels that torch.compile chose. It writes this file again, so edit a copy.\n{text.getvalue()}"


def check_sizes(arrays: Iterable[Any]) -> None:
    """Raises unless they are known when a graph is called."""
    tree_map(as_traced, [[*x.shape] for x in arrays])


def as_traced(x: Any) -> Any:
    """With the sizes of the call that is being compiled, and no guard on them."""
    if isinstance(x, torch.Tensor):
        return torch.empty_strided(*([*map(as_traced, y)] for y in (x.shape, x.stride())), dtype=x.dtype, device="meta")
    if not isinstance(x, torch.SymInt | torch.SymFloat):
        return x
    if x.node.hint is None:
        raise LeftError("its size depends on the data")
    return x.node.hint
