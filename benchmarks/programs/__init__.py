"""Whole training programs with their own loops: everyday mistakes, faults in mid-run, and long sound runs."""
