"""Rules for what the model does when it is evaluated between training steps."""
