# The kernels of llama.py and resnet.py.
x-normed: &normed
  op: gemm
  epilogue: acc * (1 / sqrt(norm[m] ** 2 * share + eps))
  operands: {norm: fp32}
x-gated: &gated
  <<: *normed
  epilogue: silu(gate * (1 / sqrt(norm[m] ** 2 * share + eps))) * up * (1 / sqrt(norm[m] ** 2 * share + eps))
x-skip: &skip {op: gemm, epilogue: "acc + skip[m, n]"}
x-decode: &decode {dtype: bf16, tile: [64, 64, 128], cluster: [1, 1]}
x-int4: &int4 {dtype: {a: bf16, b: int4}, cluster: [1, 1]}

kernels:
  - {<<: *normed, name: prefill_normed, dtype: bf16}
  - {<<: *gated, name: prefill_gated, dtype: bf16}
  - {<<: *skip, name: prefill_skip, dtype: bf16}
  - {<<: [*normed, *decode], name: decode_normed}
  - {<<: [*gated, *decode], name: decode_gated, tile: [64, 224, 128]}
  - {<<: [*skip, *decode], name: decode_skip}
  - {<<: [*normed, *int4], name: int4_normed, sweep: {tile: [[16, 64, 128], [16, 128, 128], [192, 128, 128]]}}
  - {<<: [*gated, *int4], name: int4_gated, sweep: {tile: [[16, 256, 128], [192, 128, 128]]}}
  - {<<: [*skip, *int4], name: int4_skip, sweep: {tile: [[16, 64, 128], [16, 128, 128], [128, 128, 128]]}}
  - {name: attend, op: attention, dtype: bf16, head_dim: 128, sweep: {tile: [[128, 128], [64, 128]]}}

  - {name: conv, op: conv2d, dtype: fp16, sweep: {tile: [[192, 128, 64], [256, 64, 64]]}}
  - {name: classify, op: gemm, dtype: fp16, tile: [64, 64, 128], epilogue: "acc + bias[n]"}
