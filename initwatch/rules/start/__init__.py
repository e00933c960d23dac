"""Rules for the initialisation."""
