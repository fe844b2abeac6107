# A shape is the forward convolution's [batch, height, width, channels, filters, size, stride].
backward:
  - shapes:
      - [64, 56, 56, 64, 64, 3, 1]
      - [64, 28, 28, 128, 128, 3, 1]
      - [64, 14, 14, 256, 256, 3, 1]
      - [64, 7, 7, 512, 512, 3, 1]
      - [64, 56, 56, 128, 128, 3, 2]
      - [8, 128, 128, 512, 512, 3, 1]
