# The shapes of the suites dense, waves and decode, for `codegen tune`.
x-dense: &dense
  - {m: 2048, n: 2048, k: 2048}
  - {m: 8192, n: 8192, k: 8192}
  - {m: [512, 4096], n: 4096, k: 4096}
  - {m: 4096, n: 14336, k: 4096}
  - {m: 4096, n: 4096, k: [512, 14336]}
  - {m: 1024, n: 1024, k: 1024, batch: 32}

tuning: tuned.json
kernels:
  - {name: dense_bf16, op: gemm, dtype: bf16, shapes: *dense}
  - {name: dense_fp16, op: gemm, dtype: fp16, shapes: *dense}
  - name: layouts
    op: gemm
    shapes: [{m: 4096, n: 4096, k: 4096}]
    sweep:
      dtype: [bf16, fp16]
      layout: [{a: row, b: row}, {a: col, b: col}, {a: col, b: row}]
  - name: small
    op: gemm
    dtype: bf16
    shapes:
      - {m: 2304, n: 2048, k: 8192}
      - {m: 1536, n: 1536, k: 16384}
      - {m: 256, n: 256, k: 65536}
      - {m: 128, n: 512, k: 2048}
      - {m: 1000, n: 1000, k: 1000}
      - {m: [1, 16, 64], n: [4096, 14336], k: 4096}
      - {m: [1, 16, 64, 128], n: 4096, k: 14336}
