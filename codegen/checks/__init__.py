"""Runs a kernel on random data and compares it with float64. `verify`, `tune` and `bench` all do that through here."""
