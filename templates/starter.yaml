version: 1
kernels:
  - name: linear_gelu
    op: gemm
    dtype: bf16                 # or {a: fp16, b: fp16, out: fp32}
    epilogue: gelu(acc + bias[n])
    # The rest are the defaults.
    layout: {a: row, b: col}    # x @ weight.T
    tile: [128, 256, 64]
    warps: [8, 1]
    cluster: [2, 1]
    stages: auto
