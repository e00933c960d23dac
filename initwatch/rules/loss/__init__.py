"""Rules for the loss, and for the activation that feeds it."""
