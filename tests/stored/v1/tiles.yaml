version: 1
arch: [sm_90a, sm_90]
tuning: tuned.json
functions:
  doubled: {cuda: 2 * x, reference: 2 * x}
kernels:
  - name: linear
    op: gemm
    dtype: {a: fp16, b: fp16, out: fp32}
    layout: {a: row, b: col}
    stages: auto
    schedule: auto
    epilogue: doubled(acc) + bias[n]
    operands: {bias: fp16}
    shapes: [{m: [1, 16], n: 64, k: 256}]
  - {name: int4, op: gemm, dtype: {a: fp16, b: int4}, group_size: 64, tile: 16x64x128, cluster: 1x1}
  - {name: attend, op: fmha, dtype: fp16, head_dim: 64, causal: true, sweep: {tile: [[64, 32]]}}
  - {name: conv, op: conv2d, dtype: fp16, tile: 64x64x64, cluster: 1x1}
  - {name: experts, op: moe_gemm, dtype: fp16, tile: 64x64x64}
