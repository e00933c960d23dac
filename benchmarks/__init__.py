"""Benchmarks of initwatch: `python -m benchmarks.NAME`, for `accuracy`, `programs`, `stock` and `speed`."""
