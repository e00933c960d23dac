"""Running a model again, on a copy of its state."""
