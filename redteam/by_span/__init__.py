"""Train a partition a span at a time."""
