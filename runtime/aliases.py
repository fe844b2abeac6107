"""`runtime` and `codegen` as other names for `cutlass_codegen.runtime` and `cutlass_codegen`.

Python would otherwise import each module twice, once under each name. An error raised by one copy would then not be
caught by the other copy's class.
"""

import importlib.machinery
import importlib.util
import sys
import types


def install(alias: str, name: str) -> None:
    """Makes `alias`, which is being imported, and every module under it the very modules of the package `name`."""
    sys.modules[alias] = package = importlib.import_module(name)
    sys.meta_path.insert(0, _Importer(alias, package))


class _Importer:
    def __init__(self, alias: str, package: types.ModuleType) -> None:
        self._alias, self._package = alias, package

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        ours = name.startswith(f"{self._alias}.") and sys.modules.get(self._alias) is self._package
        # `python -m codegen` wants the code of __main__, which only the usual importer can give it.
        if not ours or name.endswith(".__main__") or not importlib.util.find_spec(self._real(name)):
            return None
        return importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        """Python makes an empty module, which `exec_module` replaces."""

    def exec_module(self, module: types.ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._real(module.__name__))

    def _real(self, name: str) -> str:
        return self._package.__name__ + name.removeprefix(self._alias)
