# The kernels of llama.py and resnet.py.
kernels:
  - {name: prefill, op: gemm, dtype: bf16}
  - {name: prefill_skip, op: gemm, dtype: bf16, epilogue: "acc + skip[m, n]"}
  - {name: prefill_swiglu, op: gemm, dtype: bf16, epilogue: silu(gate) * up}
  - {name: decode, op: gemm, dtype: bf16, tile: [64, 64, 128], cluster: [1, 1]}
  - {name: decode_skip, op: gemm, dtype: bf16, tile: [64, 64, 128], cluster: [1, 1], epilogue: "acc + skip[m, n]"}
  - {name: decode_swiglu, op: gemm, dtype: bf16, tile: [64, 224, 128], cluster: [1, 1], epilogue: silu(gate) * up}
  - &int4
    name: int4
    op: gemm
    dtype: {a: bf16, b: int4}
    cluster: [1, 1]
    sweep: {tile: [[16, 64, 128], [16, 128, 128], [256, 128, 128]]}
  - <<: *int4
    name: int4_skip
    epilogue: acc + skip[m, n]
    sweep: {tile: [[16, 64, 128], [16, 128, 128], [128, 128, 128]]}
  - <<: *int4
    name: int4_swiglu
    epilogue: silu(gate) * up
    sweep: {tile: [[16, 256, 128], [256, 128, 128]]}
  - {name: attend, op: attention, dtype: bf16, head_dim: 128, sweep: {tile: [[128, 128], [64, 128]]}}

  - {name: conv, op: conv2d, dtype: fp16, sweep: {tile: [[192, 128, 64], [256, 64, 64]]}}
  - {name: classify, op: gemm, dtype: fp16, tile: [64, 64, 128], epilogue: "acc + bias[n]"}
