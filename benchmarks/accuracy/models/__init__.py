"""The models of the accuracy benchmark, written in the many styles that people use."""
