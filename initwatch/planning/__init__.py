"""Initialisation schemes, edits and their code, for advice and for repairs. Free of torch."""
