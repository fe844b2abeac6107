# A shape is [tokens, experts, K, N].
grouped:
  - &grouped {shapes: [[4096, 128, 1024, 4096], [8192, 8, 4096, 14336], [32768, 128, 2048, 1536]]}
  - {<<: *grouped, skewed: true}
scaled:
  - {dtypes: [e4m3], blocks: true, shapes: [[32768, 8, 7168, 4096], [32768, 32, 2048, 7168], [1024, 32, 7168, 4096]]}
  - {floats: mxfp4, shapes: [[32, 32, 2880, 5760], [8192, 32, 2880, 5760]]}  # gpt-oss's top 4 of 8 and 2048 tokens
