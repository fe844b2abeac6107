# A shape is [tokens, experts, K, N].
grouped:
  - &grouped {shapes: [[4096, 128, 1024, 4096], [8192, 8, 4096, 14336], [32768, 128, 2048, 1536]]}
  - {<<: *grouped, skewed: true}
