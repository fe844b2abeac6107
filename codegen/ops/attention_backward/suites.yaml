# A shape is [batch, heads, queries, keys, head size].
backward:
  - shapes: [[2, 16, 8192, 8192, 128]]
  - causal: true
    shapes: [[2, 16, 8192, 8192, 128], [4, 32, 4096, 4096, 64], [16, 16, 1024, 1024, 128], [2, 8, 4096, 4096, 256]]
