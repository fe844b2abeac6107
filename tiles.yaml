version: 1
arch: sm_90a
kernels:
  # x @ weight.T. The runtime picks the member of the family that suits each shape.
  - name: linear
    op: gemm
    dtype: bf16
    sweep:
      tile: [[128, 256, 64], [128, 128, 64]]

  - name: linear_gelu
    op: gemm
    dtype: bf16
    tile: [128, 256, 64]
    warps: [8, 1]
    cluster: [2, 1]
    stages: auto
    epilogue: gelu(acc + bias[n])
    shapes: [{m: [1000, 4096], n: 4096, k: 1024}]

  # The first half of B's columns gates the second, so the output is half as wide.
  - name: swiglu
    op: gemm
    dtype: bf16
    epilogue: silu(gate) * up

  # BLAS's GEMM on row-major matrices. Ping-pong hides the time spent reading c.
  - name: blas
    op: gemm
    dtype: {a: fp16, b: fp16, out: fp32}
    layout: {a: row, b: row}
    tile: [64, 256, 64]
    pingpong: true
    epilogue: alpha * acc + beta * c[m, n]

  # One family for prefill and decoding. Each member serves every mask, and paged and packed batches.
  - name: attend
    op: attention
    dtype: bf16
    head_dim: 128
    causal: true
    sweep:
      tile: [[128, 128], [64, 128]]

  # Serves any convolution. With `depthwise: true` it would be a direct kernel, for those alone.
  - name: conv_relu
    op: conv2d
    dtype: fp16
    tile: [128, 128, 64]
    epilogue: relu(acc + bias[n])
