"""Serves a batch whose rows each have their own LoRA adapter, on one int4 weight, in two kernels.

The first product takes every adapter's down projection, and its epilogue keeps the columns of the row's own. The second
is the layer itself, with the up projections as one more pair.
"""

import torch

import cutlass_codegen

TOKENS, HIDDEN, ADAPTERS, RANK = 32, 4096, 8, 16


def main() -> None:
    kernels = cutlass_codegen.jit()
    with torch.device("cuda"):
        x, weight = torch.randn(TOKENS, HIDDEN).bfloat16(), (torch.randn(HIDDEN, HIDDEN) / 64).bfloat16()
        down = (torch.randn(ADAPTERS, RANK, HIDDEN) / 64).bfloat16()
        up = (torch.randn(HIDDEN, ADAPTERS, RANK) / 4).bfloat16()
        adapter = torch.randint(-1, ADAPTERS, (TOKENS,))  # -1 for none
    w = kernels.quantize(weight.T, bits=4)

    xa = kernels.gemm(x, down.flatten(0, 1).T, epilogue=f"where(n // {RANK} == adapter[m], acc, 0)", adapter=adapter)
    y = kernels.gemm((x, xa), (w, up.flatten(1).T))

    own = torch.einsum("tk,trk,ntr->tn", x.double(), down[adapter].double(), up[:, adapter].double())
    expected = x.double() @ w.dequantize().double() + own * (adapter >= 0)[:, None]
    error = (y - expected).norm() / expected.norm()
    assert error < 0.01
    print(f"{TOKENS} rows on {ADAPTERS} adapters are off by {error:.4f}")


if __name__ == "__main__":
    main()
