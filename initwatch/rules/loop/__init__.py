"""Rules for the training loop and the optimizer's settings."""
