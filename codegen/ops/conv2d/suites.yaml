# A shape is [batch, height, width, channels, filters, filter size, stride], and then the groups if there are several.
conv:
  - dtypes: [fp16]
    shapes:
      - [64, 56, 56, 64, 64, 3, 1]
      - [64, 56, 56, 64, 256, 1, 1]
      - [64, 28, 28, 128, 128, 3, 1]
      - [64, 14, 14, 256, 256, 3, 1]
      - [64, 7, 7, 512, 512, 3, 1]
      - [64, 56, 56, 128, 128, 3, 2]
      - [8, 128, 128, 512, 512, 3, 1]
conv-thin:
  - dtypes: [fp16]
    shapes: [[64, 224, 224, 3, 64, 7, 2], [16, 112, 112, 16, 32, 3, 1], [1, 224, 224, 32, 32, 5, 1]]
conv-groups:
  - kind: plain
    shapes:
      - [64, 56, 56, 128, 128, 3, 1, 32]
      - [64, 14, 14, 512, 512, 3, 1, 32]
      - [64, 56, 56, 96, 96, 7, 1, 96]
      - [64, 14, 14, 384, 384, 7, 1, 384]
      - [64, 56, 56, 144, 144, 3, 1, 144]
      - [64, 28, 28, 240, 240, 5, 1, 240]
layers: layers.yaml
programs:
  - {kind: program, program: batch-norm, shapes: [[64, 56, 56, 64, 256, 1, 1], [64, 14, 14, 256, 256, 3, 1]]}
