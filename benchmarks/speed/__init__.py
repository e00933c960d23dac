"""What initwatch costs in time, memory and disk: each target beside its measured figure."""
