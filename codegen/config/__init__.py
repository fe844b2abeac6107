"""Reads `tiles.yaml`: text, then a document with line numbers, then checked keys, then kernels."""
