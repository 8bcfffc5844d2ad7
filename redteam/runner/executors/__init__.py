"""Where trials run: here, on several devices at once, or on a Ray cluster."""
