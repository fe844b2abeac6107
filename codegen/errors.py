"""Errors of the generator's side."""

from cutlass_codegen.runtime import Error


class ConfigError(Error, ValueError):
    """A config is wrong. The message starts with the file and line."""


class UsageError(Error, ValueError):
    """A command was given something that it cannot use."""


class CheckError(Error):
    """A check failed: a stale bundle, or a wrong result."""


class RuleError(Exception):
    """A kernel cannot exist. `key` is the config key to change."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key}: {reason}")
        self.key, self.reason = key, reason
