"""Statistics of tensors, and their sums for each layer."""
