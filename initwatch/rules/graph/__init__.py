"""Rules for the autograd graph."""
