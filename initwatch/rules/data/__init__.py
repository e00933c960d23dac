"""Rules for the data and their shapes."""
