version: 1
kernels:
  - name: norm
    op: gemm
    dtype: bf16
    tile: 128x112x64
    swizzle: 2
    programmatic_launch: false
    epilogue: "h = acc + c[m, n]; kept[m, n] = h; ss[m] = sum(h * h); peaks[n] = max(h); gelu(h)"
    outputs: {kept: fp32}
    shapes: &small [{m: 200, n: 256, k: 256}]
  - {name: deep, op: gemm, dtype: fp16, tile: 64x32x128, cluster_k: 2, addends: [fp16], shapes: *small}
  - {name: unstaged, op: gemm, dtype: bf16, stages: 0, tile: 16x8x128, shapes: *small}
  - {name: blocks, op: gemm, dtype: e4m3, scales: {a: [1, 128], b: [128, 128]}, tile: 64x128x128, shapes: *small}
  - {name: thin, op: gemm, dtype: {a: bf16, b: mxfp4}, tile: 8x128x128, cluster: 1x1, shapes: *small}
  - name: groups
    op: conv2d
    dtype: bf16
    patch: {size: 3, channels: 4, images: 2}
    shapes: [{batch: 3, height: 9, width: 9, channels: 16, filters: 16, size: 3, groups: 4}]
  - name: cache
    op: attention
    dtype: bf16
    kv_dtype: e4m3
    head_dim: 64
    mask: true
    shapes: &heads [{heads: 2, queries: 70, keys: 200}]
  - {name: gradients, op: attention_backward, dtype: bf16, head_dim: 64, shapes: *heads}
