# A shape is [tokens, experts, k, n].
backward:
  - shapes: [[32768, 128, 2048, 1536], [8192, 8, 4096, 14336]]
