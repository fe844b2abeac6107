# The kernels of llama.py and resnet.py.
x-rope: &rope
  op: gemm
  epilogue: |
    x = acc * rsqrt(ss[m] / 4096 + 1e-5)
    y = where(n < 5120, x * c[pos[m], n % 128] + rotate_half(x, 128) * s[pos[m], n % 128], x)
    keys[slot[m], n - 4096] = y
    values[slot[m], n - 5120] = y
    y
  operands: {ss: fp32}
x-gated: &gated
  op: gemm
  epilogue: |
    r = rsqrt(ss[m] / 4096 + 1e-5)
    silu(gate * r) * (up * r)
  operands: {ss: fp32}
x-residual: &residual
  op: gemm
  epilogue: |
    h = acc + residual[m, n]
    carried[m, n] = h
    ss[m] = sum(h * h)
    h * gamma[n]
x-int4: &int4 {dtype: {a: bf16, b: int4}, cluster: [1, 1]}

kernels:
  # Decoding has only 48 of these tiles. In pairs, twice as many SMs load the weights.
  - {<<: *rope, name: rope, dtype: bf16, sweep: {tile: [[64, 128, 64], [128, 256, 64]]}}
  - {<<: *gated, name: gated, dtype: bf16, sweep: {tile: [[64, 112, 128], [128, 256, 64]], cluster: [[1, 1], [2, 1]]}}
  - &plain
    <<: *residual
    dtype: bf16
    name: residual
    schedule: data_parallel
    sweep: {tile: [[64, 32, 128], [128, 256, 64]], cluster: [[1, 1], [2, 1]]}
  - {<<: *plain, name: invariant_residual, invariant: true}
  - {<<: [*rope, *int4], name: int4_rope, sweep: {tile: [[32, 128, 128], [128, 128, 128]]}}
  - {<<: [*gated, *int4], name: int4_gated, sweep: {tile: [[16, 256, 128], [32, 256, 128], [192, 128, 128]]}}
  - {<<: [*residual, *int4], name: int4_residual, sweep: {tile: [[16, 128, 128], [32, 64, 128], [96, 128, 128], [64, 256, 128]]}}
  - {name: attend, op: attention, dtype: bf16, head_dim: 128, causal: true, sweep: {tile: [[128, 128], [64, 128], [64, 64]]}}

  - {name: conv, op: conv2d, dtype: fp16, sweep: {tile: [[192, 128, 64], [256, 64, 64]]}}
  - {name: classify, op: gemm, dtype: fp16, tile: [64, 64, 128], epilogue: "acc + bias[n]"}
