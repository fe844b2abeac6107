"""Launches the helper kernels that several operations share. A helper has no config, and serves every dtype."""
