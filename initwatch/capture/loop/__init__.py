"""The training loop: its steps, passes, losses and optimizers."""
