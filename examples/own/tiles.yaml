include_dirs: [include]

functions:
  mish:
    cuda: x * tanhf(log1pf(expf(x)))
    reference: x * tanh(log(1 + exp(x)))

kernels:
  - name: linear_mish
    op: gemm
    dtype: bf16
    tile: [128, 128, 64]
    epilogue: mish(acc + bias[n])

  # The epilogue says what the template computes, so `codegen verify` can check it.
  - name: linear_shrink
    op: gemm
    dtype: bf16
    tile: [128, 128, 64]
    epilogue: acc - clamp(acc, -0.5, 0.5)
    template: shrink.cu.j2
    params: {threshold: 0.5}
