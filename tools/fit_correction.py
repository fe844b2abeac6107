"""Fits the network that corrects the cost model to an H100's times from `time_schedules.py`, and writes it."""

import argparse
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from fit_cost_model import Time, quality, read
from torch.nn.utils.rnn import pad_sequence

from cutlass_codegen.runtime.core.driver import Device
from cutlass_codegen.runtime.product import correction, cost

WIDTHS = (96, 32)  # of the hidden layers
STEPS, SHAPES_IN_A_STEP, RATE, DECAY = 100_000, 32, 0.01, 0.3
SHARED = 0.3  # what an error counts for if all of a shape's times have it, since that changes no choice
OUTLIER = 0.05  # the relative error beyond which a time counts for less
TYPICAL = 0.1  # of the logarithm of a correction


def features(time: Time, device: Device) -> tuple[float, ...]:
    us = cost.model_of(time.problem, time.tiling, device).estimate(time.schedule)
    return correction.features(time.problem, time.tiling, time.schedule, us)


def fit(shapes: Sequence[Sequence[Time]], device: Device, steps: int = STEPS) -> str:
    """The text of a network."""
    torch.manual_seed(0)
    found = [torch.tensor([features(x, device) for x in times]) for times in shapes]
    errors = [(torch.tensor([x.us for x in times]) / own[:, 0]).log() for times, own in zip(shapes, found, strict=True)]
    every = torch.cat(found)
    mean, spread = every.log1p().mean(0), every.log1p().std(0).clamp(min=0.01)
    layers = _train([(x.log1p() - mean) / spread for x in found], [x / TYPICAL for x in errors], steps)

    weights, biases = ([getattr(x, name).detach() for x in layers] for name in ("weight", "bias"))
    weights[0], biases[0] = weights[0] / spread, biases[0] - weights[0] @ (mean / spread)
    weights[-1], biases[-1] = weights[-1] * TYPICAL, biases[-1] * TYPICAL
    listed = [[_rounded(w), _rounded(b)] for w, b in zip(weights, biases, strict=True)]
    network = {"lowest": _rounded(every.amin(0)), "highest": _rounded(every.amax(0)), "layers": listed}
    return json.dumps(network, separators=(",", ":")).replace("],", "],\n") + "\n"


def _train(inputs: Sequence[Any], targets: Sequence[Any], steps: int) -> list[Any]:
    """Each of the inputs and targets has one shape's times."""
    x, y, timed = (pad_sequence(z, batch_first=True) for z in (inputs, targets, [*map(torch.ones_like, targets)]))
    layers = [torch.nn.Linear(*sizes) for sizes in itertools.pairwise((x.shape[-1], *WIDTHS, 1))]
    network = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.ReLU())))[:-1]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=DECAY, fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, steps)
    for batch in torch.randint(len(x), (steps, SHAPES_IN_A_STEP)):
        errors = (network(x[batch])[..., 0] - y[batch]) * timed[batch]
        errors = errors - (1 - SHARED) * timed[batch] * (errors.sum(1) / timed[batch].sum(1))[:, None]
        optimizer.zero_grad()
        torch.nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), beta=OUTLIER / TYPICAL).backward()
        optimizer.step()
        rates.step()
    return layers


def _rounded(values: Any) -> Any:
    return [*map(_rounded, values)] if values.dim() else round(float(values), 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, nargs="+", help="best taken on several cards, whose GPCs differ")
    parser.add_argument("--output", type=Path, default=Path(correction.__file__).with_name(correction.FILE))
    parser.add_argument("--steps", type=int, default=STEPS)
    arguments = parser.parse_args()
    devices, files = zip(*map(read, arguments.times), strict=True)
    shapes, device = [*itertools.chain(*files)], devices[0]
    held_out, text = shapes[::8], fit([x for index, x in enumerate(shapes) if index % 8], device, arguments.steps)
    arguments.output.write_text(text, "utf-8")
    found, network = [[features(x, device) for x in times] for times in held_out], correction.Network.read(text)
    for name, factor in (("Uncorrected", lambda _: 1.0), ("Corrected", network.factor)):
        estimates = [[x[0] * factor(x) for x in own] for own in found]
        print(f"{name}, on {len(held_out)} shapes left out of the fit: {quality(held_out, estimates)}.")


if __name__ == "__main__":
    main()
