# A shape is [M, N, K] or [M, N, K, batches], and N counts B's columns.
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
    against_padding: true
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
  - random: {count: 200, low: 128, high: 8192}
    against_data_parallel: true
dtypes:
  - {dtypes: [e4m3], shapes: [[4096, 4096, 4096]], peer: scaled_mm}
  - {dtypes: [e4m3], shapes: [[4096, 4096, 4096]], peer: scaled_mm, precision: fast}
  - {dtypes: [int8], shapes: [[4096, 4096, 4096]], peer: int_mm}
  - {dtypes: [fp32], shapes: [[4096, 4096, 4096]], precision: tf32}
  - {dtypes: [fp32], shapes: [[4096, 4096, 4096]]}
fp8-short:
  - {dtypes: [e4m3], shapes: [[4096, 24576, 1536], [4096, 7168, 2048]], peer: scaled_mm}
layers: layers.yaml
quantized:
  - &int4
    kind: quantized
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
scaled:
  - kind: scaled
    dtypes: [e4m3]
    shapes: [[4096, 7168, 16384], [4096, 4096, 7168], [4096, 24576, 1536], [64, 7168, 16384], [128, 4096, 7168]]
  - &floats
    kind: quantized
    floats: mxfp4
    shapes: [[1, 14336, 4096], [16, 14336, 4096], [64, 14336, 4096], [256, 14336, 4096], [2048, 14336, 4096]]
  - {<<: *floats, floats: nvfp4}
  - {<<: *floats, floats: "", narrow: true}
programs:
  - {kind: program, program: residual, shapes: [[4096, 4096, 4096], [4096, 4096, 14336], [32, 4096, 14336]]}
  - {kind: program, program: rope, shapes: &qkv [[4096, 6144, 4096], [32, 6144, 4096]]}
  - {kind: program, program: head-norm, shapes: *qkv}
  - {kind: program, program: swiglu-to-fp8, shapes: [[4096, 28672, 4096]]}
  - {kind: program, program: loss, shapes: [[8192, 128256, 4096]]}
adapters:
  - &adapter {kind: adapter, shapes: [[16, 4096, 4096], [16, 14336, 4096], [4096, 4096, 4096], [4096, 14336, 4096]]}
  - {<<: *adapter, bits: 4}
  - {kind: adapter, rank: 128, shapes: [[16, 4096, 4096], [4096, 4096, 4096]]}
