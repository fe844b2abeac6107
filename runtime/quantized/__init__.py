"""Quantized weights away from the kernels: their layout, the checkpoints that they come from, and their files.

This code only rearranges arrays, so it runs in the arrays' own library, on whichever device they are.
"""
