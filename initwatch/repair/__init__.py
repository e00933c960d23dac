"""Initialisation schemes, the search for a repair, and the code that repeats it."""
