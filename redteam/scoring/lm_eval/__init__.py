"""The bridge to lm-eval. Nothing else touches that library."""
