import textwrap
from typing import NamedTuple

import pytest

from codegen import cli
from codegen.config import loader
from codegen.errors import ConfigError


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def load(here):
    """Loads text or bytes as tiles.yaml."""

    def load(text):
        (here / "tiles.yaml").write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return loader.load((here / "tiles.yaml").relative_to(here))

    return load


@pytest.fixture
def refusal(load):
    def refusal(text):
        with pytest.raises(ConfigError) as caught:
            load(text)
        return str(caught.value)

    return refusal


@pytest.fixture
def command(here, tmp_path, capsys, monkeypatch):
    """Runs `codegen` with a cold cache. Whatever would print a traceback fails the test."""
    monkeypatch.setenv("CUTLASS_CODEGEN_CACHE", str(tmp_path / "cache"))

    def command(*arguments):
        with pytest.raises(SystemExit) as caught:
            cli.main([str(argument) for argument in arguments])
        return Finished(caught.value.code or 0, *capsys.readouterr())

    return command
