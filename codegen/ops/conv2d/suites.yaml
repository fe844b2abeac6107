# A shape is [batch, height, width, channels, filters, filter size, stride].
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
programs:
  - {kind: program, program: batch-norm, shapes: [[64, 56, 56, 64, 256, 1, 1], [64, 14, 14, 256, 256, 3, 1]]}
