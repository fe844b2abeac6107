# A shape is [batch, height, width, channels, filters, size, stride].
backward:
  - {depth: 8, shapes: [[1, 256, 256, 96, 96, 3, 1]]}
  - {depth: 4, shapes: [[1, 64, 64, 384, 384, 3, 1]]}
  - {depth: 64, shapes: [[2, 64, 64, 32, 32, 3, 1]]}
