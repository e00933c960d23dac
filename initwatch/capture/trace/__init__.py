"""The dataflow of one forward pass, operation by operation."""
