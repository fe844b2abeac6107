# A shape is [tokens, experts, K, N].
moe-fp32:
  - {dtypes: [fp32], shapes: [[4096, 128, 1024, 4096]]}
# A layer is [tokens, experts, top k, d, I].
moe:
  - {kind: layer, shapes: [[64, 128, 8, 2048, 768], [8192, 128, 8, 2048, 768]]}
