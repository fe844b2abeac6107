"""A part of a config's file, which gives its errors their line."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from cutlass_codegen.runtime.core.errors import suggestion
from cutlass_codegen.runtime.epilogue import ProgramError

from ..errors import ConfigError
from .document import Item
from .fields import show

Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Place:
    path: Path
    item: Item
    subject: str = ""

    def describe(self, keys: Sequence[str | int], message: str, line: int = 0) -> str:
        named = ".".join(key[:80] for key in keys if isinstance(key, str))
        return ": ".join(filter(None, (f"{self.path}:{line or self.item.line_of(keys)}", self.subject, named, message)))

    def program_error(self, key: str, error: ProgramError) -> ConfigError:
        """At the statement's own line of the file, if the program is a literal block."""
        start = self.item.children[key].text_line
        return ConfigError(self.describe([key], str(error), start and start + error.position.line - 1))

    def error(self, keys: Sequence[str | int], message: str) -> ConfigError:
        return ConfigError(self.describe(keys, message))

    def mapping(self, what: str) -> dict[str, Any]:
        if not isinstance(self.item.value, dict):
            raise self.error((), f"expected {what}, not {show(self.item.value)}.")
        return self.item.value

    def validate(self, model: type[Model], data: dict[str, Any], swept: Sequence[str | int] = ()) -> Model:
        try:
            return model.model_validate(data)
        except ValidationError as failure:
            # A misspelt key also shows up as a missing one, and is the better clue.
            error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        keys = error["loc"]
        if error["type"] == "extra_forbidden":
            known = model.model_fields if len(keys) == 1 else _nested_keys(model, str(keys[0]))
            message = f"unknown key. {suggestion(str(keys[-1]), known)}"
        elif error["type"] == "missing":
            message = "this key is required."
        elif error["type"] == "value_error":
            message = str(error["ctx"]["error"])
        else:
            kind = {"string": "text", "list": "a list", "tuple": "a list"}.get(error["type"].split("_")[0], "a mapping")
            message = f"expected {kind}, not {show(error['input'])}."
        raise self.error(swept or keys, message)


def _nested_keys(model: type[BaseModel], key: str) -> Sequence[str]:
    annotation: Any = model.model_fields[key].annotation
    return list(next(x for x in annotation.__args__ if hasattr(x, "model_fields")).model_fields)
