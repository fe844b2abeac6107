# Written by tools/collect_layers.py.
# A shape is [batch, heads, queries, keys, head size, query heads for each head of K and V, causal].
- model: ViT-B/16
  shapes:
    - [1, 12, 197, 197, 64, 1, false]
    - [64, 12, 197, 197, 64, 1, false]
- model: BERT-base
  shapes:
    - [1, 12, 128, 128, 64, 1, false]
    - [64, 12, 128, 128, 64, 1, false]
- model: Whisper-large-v3
  shapes:
    - [8, 20, 1500, 1500, 64, 1, false]
- model: SDXL-UNet
  shapes:
    - [2, 10, 4096, 4096, 64, 1, false]
    - [2, 10, 4096, 77, 64, 1, false]
    - [2, 20, 1024, 1024, 64, 1, false]
    - [2, 20, 1024, 77, 64, 1, false]
- model: Llama-3-8B
  shapes:
    - [1, 32, 1, 4096, 128, 4, false]
    - [32, 32, 1, 4096, 128, 4, false]
    - [1, 32, 512, 512, 128, 4, true]
    - [1, 32, 4096, 4096, 128, 4, true]
- model: Qwen2.5-7B
  shapes:
    - [1, 28, 1, 4096, 128, 7, false]
    - [32, 28, 1, 4096, 128, 7, false]
    - [1, 28, 512, 512, 128, 7, true]
    - [1, 28, 4096, 4096, 128, 7, true]
- model: Gemma-2-9B
  shapes:
    - [1, 16, 1, 4096, 256, 2, false]
    - [32, 16, 1, 4096, 256, 2, false]
    - [1, 16, 512, 512, 256, 2, true]
    - [1, 16, 4096, 4096, 256, 2, true]
