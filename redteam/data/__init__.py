"""Users' files: rows, YAML, queries, query sets and their tokens."""
