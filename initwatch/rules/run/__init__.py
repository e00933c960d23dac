"""Rules for the course of a run."""
