"""Run a model: load it, batch its rows, score text and generate it."""
