"""Takes the gradients of a function of named inputs, and compares them."""

import torch


def gradients(call, inputs, dtype=None, used=(0,)):
    """Of a loss that weighs the `used` results at random, alike at each call."""
    floats = {name: x for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
    floats = {name: x.detach().to(dtype or x.dtype).requires_grad_(x.requires_grad) for name, x in floats.items()}
    leaves = {name: x for name, x in floats.items() if x.requires_grad}
    results, generator = call(**inputs | floats), torch.Generator("cpu").manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator, device="cpu").bfloat16().to(x) for x in results]
    found = torch.autograd.grad(
        [results[x] for x in used], [*leaves.values()], [weights[x] for x in used], allow_unused=True
    )
    return {name: x.double() for name, x in zip(leaves, found, strict=True) if x is not None}


def assert_close(got, expected):
    for name, exact in expected.items():
        assert (got[name] - exact).norm() < 0.02 * exact.norm(), name
        assert (got[name] - exact).abs().max() < 0.03 * exact.abs().max(), name


def assert_opcheck_passes(call):
    """For each of our custom ops that it calls."""

    class Recording(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.extend([(op, args)] * (op.namespace == "cutlass_codegen"))
            return op(*args, **kwargs or {})

    calls = []
    with Recording():
        call()
    assert calls
    assert {x for op, args in calls for x in torch.library.opcheck(op, args).values()} == {"SUCCESS"}
