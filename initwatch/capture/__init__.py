"""The only code that touches hooks: steps, statistics, dataflow and the origin of a NaN."""
