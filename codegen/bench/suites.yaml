# The suites of `codegen bench`. A shape is [M, N, K] or [M, N, K, batches], and N counts B's columns.
# An entry is every combination of its shapes, dtypes and layouts. `random` draws log-uniform multiples of 8.
dense:
  - dtypes: [bf16, fp16]
    shapes:
      - [2048, 2048, 2048]
      - [4096, 4096, 4096]
      - [8192, 8192, 8192]
      - [4096, 14336, 4096]
      - [4096, 4096, 14336]
      - [512, 4096, 4096]
      - [4096, 4096, 512]
      - [1024, 1024, 1024, 32]
  - dtypes: [bf16, fp16]
    layouts: [[row, row], [col, col], [col, row]]
    shapes: [[4096, 4096, 4096]]
fused:
  - {shapes: [[4096, 14336, 4096]], epilogue: "gelu_tanh(acc + bias[n])", peer: cublaslt_gelu}
  - {shapes: [[4096, 28672, 4096]], epilogue: "silu(gate) * up", peer: eager_swiglu}
  - {shapes: [[4096, 4096, 4096]], epilogue: "acc + bias[n] + residual[m, n]", peer: eager_residual}
unaligned:
  - shapes: [[4096, 4095, 4097], [2048, 50257, 768], [1001, 1003, 1005]]
waves:
  - shapes:
      - [2304, 2048, 8192]
      - [1536, 1536, 16384]
      - [256, 256, 65536]
      - [128, 4096, 14336]
      - [128, 512, 2048]
      - [1000, 1000, 1000]
decode:
  - shapes: [[1, 4096, 4096], [16, 4096, 4096], [64, 4096, 4096]]
  - shapes: [[1, 14336, 4096], [16, 14336, 4096], [64, 14336, 4096]]
  - shapes: [[1, 4096, 14336], [16, 4096, 14336], [64, 4096, 14336]]
sweep:
  - random: {count: 200, seed: 0, low: 128, high: 8192}
    against_data_parallel: true

# For attention, a shape is [batch, heads, queries, keys, head size]. `group` query heads share a head of K and V.
attention-reference:
  - &reference {op: attention, dtypes: [fp16], shapes: [[2, 8, 3328, 4096, 128], [2, 8, 3328, 4096, 64]]}
attention:
  - *reference
  - {op: attention, dtypes: [fp16], shapes: [[2, 16, 8192, 8192, 128]]}
  - op: attention
    dtypes: [fp16]
    causal: true
    shapes: [[2, 16, 8192, 8192, 128], [2, 32, 8192, 8192, 64], [16, 16, 1024, 1024, 128]]
attention-decode:
  - {op: attention, dtypes: [fp16], page: 16, shapes: [[8, 32, 1, 8192, 128]]}
  - {op: attention, dtypes: [fp16], page: 16, group: 4, shapes: [[1, 32, 1, 32768, 128], [64, 32, 1, 2048, 128]]}

# For a convolution, a shape is [batch, height, width, channels, filters, filter size, stride].
conv:
  - op: conv2d
    dtypes: [fp16]
    shapes:
      - [64, 56, 56, 64, 64, 3, 1]
      - [64, 56, 56, 64, 256, 1, 1]
      - [64, 28, 28, 128, 128, 3, 1]
      - [64, 14, 14, 256, 256, 3, 1]
      - [64, 7, 7, 512, 512, 3, 1]
      - [64, 56, 56, 128, 128, 3, 2]
      - [8, 128, 128, 512, 512, 3, 1]
conv-thin:
  - op: conv2d
    dtypes: [fp16]
    shapes: [[64, 224, 224, 3, 64, 7, 2], [16, 112, 112, 16, 32, 3, 1], [1, 224, 224, 32, 32, 5, 1]]

dtypes:
  - {dtypes: [e4m3], shapes: [[4096, 4096, 4096]], peer: scaled_mm}
  - {dtypes: [e4m3], shapes: [[4096, 4096, 4096]], peer: scaled_mm, precision: fast}
  - {dtypes: [int8], shapes: [[4096, 4096, 4096]], peer: int_mm}
  - {dtypes: [fp32], shapes: [[4096, 4096, 4096]], precision: tf32}
  - {dtypes: [fp32], shapes: [[4096, 4096, 4096]]}

# A grouped shape is [tokens, experts, K, N]. With `sorts`, each token names its expert, and the weights are [E, K, N].
grouped:
  - &grouped {op: grouped, shapes: [[4096, 128, 1024, 4096], [8192, 8, 4096, 14336], [32768, 128, 2048, 1536]]}
  - {<<: *grouped, skewed: true}
moe-fp32:
  - {op: grouped, dtypes: [fp32], sorts: true, shapes: [[4096, 128, 1024, 4096]]}
# A layer is [tokens, experts, top k, d, I].
moe:
  - {op: moe, shapes: [[64, 128, 8, 2048, 768], [8192, 128, 8, 2048, 768]]}

quantized:
  - &int4
    op: quantized
    shapes:
      - [1, 14336, 4096]
      - [16, 14336, 4096]
      - [64, 14336, 4096]
      - [256, 14336, 4096]
      - [2048, 14336, 4096]
      - [1, 4096, 4096]
      - [16, 4096, 4096]
      - [64, 4096, 4096]
      - [256, 4096, 4096]
      - [2048, 4096, 4096]
  - {<<: *int4, bits: 8}
