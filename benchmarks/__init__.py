"""Benchmarks of initwatch: `python -m benchmarks.accuracy`, `benchmarks.stock` and `benchmarks.speed`."""
