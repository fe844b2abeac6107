version: 1
arch: sm_90a                    # H100; or sm_80 for an A100, sm_89 for an L4, or a list
kernels:
  - name: linear_gelu
    op: gemm
    dtype: bf16                 # or {a: fp16, b: fp16, out: fp32}
    epilogue: gelu(acc + bias[n])
    layout: {a: row, b: col}    # x @ weight.T
    # These are the defaults on sm_90a. Other architectures have their own.
    # tile: [128, 256, 64]
    # warps: [8, 1]
    # cluster: [2, 1]
    # stages: auto
