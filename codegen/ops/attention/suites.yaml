# A shape is [batch, heads, queries, keys, head size]. `group` query heads share a head of K and V.
attention-reference:
  - {dtypes: [fp16], shapes: &reference [[2, 8, 3328, 4096, 128], [2, 8, 3328, 4096, 64]]}
attention:
  - {dtypes: [fp16, bf16], shapes: *reference}
  - {dtypes: [fp16, bf16], shapes: [[2, 16, 8192, 8192, 128]]}
  - dtypes: [fp16, bf16]
    causal: true
    shapes: [[2, 16, 8192, 8192, 128], [2, 32, 8192, 8192, 64], [16, 16, 1024, 1024, 128]]
attention-short:
  - shapes: [[64, 12, 197, 197, 64], [64, 12, 128, 128, 64]]
  - {causal: true, shapes: [[32, 16, 512, 512, 128]]}
layers: layers.yaml
attention-decode:
  - {dtypes: [fp16, bf16], page: 16, shapes: [[8, 32, 1, 8192, 128]]}
  - {dtypes: [fp16, bf16], page: 16, group: 4, shapes: [[1, 32, 1, 32768, 128], [64, 32, 1, 2048, 128]]}
attention-serving:
  - &sinks {sinks: true, causal: true, group: 8, shapes: [[1, 64, 8192, 8192, 64]]}
  - {<<: *sinks, window: 128}
  - {fp8_cache: true, page: 16, group: 4, shapes: [[64, 32, 1, 4096, 128], [8, 32, 1, 32768, 128]]}
  - &narrow {dtypes: [bf16], fp8_cache: true, fp8_q: true, shapes: [[2, 16, 8192, 8192, 128]]}
  - {<<: *narrow, causal: true}
  - {dtypes: [bf16], page: 64, group: 16, shapes: [[128, 16, 1, 4096, 576]]}
  - {dtypes: [bf16], page: 64, group: 128, shapes: [[128, 128, 2, 4096, 576]]}
  - {mask: documents, shapes: &long [[1, 32, 16384, 16384, 128]]}
  - {mask: blocks, shapes: *long}
