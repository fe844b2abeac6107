"""Reads a built bundle, loads its kernels and launches them. This package imports nothing else of ours.

Read it in this order: `manifest` and `bundle` for what is on disk, `driver` for loading, and `launch` for launching.
"""
