"""`examples/train.py`."""

import runpy

import pytest

from ..support.helpers import ROOT

torch = pytest.importorskip("torch")


def test_the_losses_follow_torchs(kernels, device, monkeypatch):
    from runtime.torch import autocast

    if device == "cpu":  # where the swapped layers follow no autocast
        monkeypatch.setattr(autocast, "autocast_dtype", lambda x: torch.bfloat16)
    compare = runpy.run_path(str(ROOT / "examples/train.py"))["compare"]
    for _, ours, theirs in compare(kernels, 4 if device == "cpu" else 200):
        assert (ours - theirs).abs().mean() < (0.003 if device == "cpu" else 0.05)
        assert device == "cpu" or ours[-10:].mean() < 0.6 * ours[0]
