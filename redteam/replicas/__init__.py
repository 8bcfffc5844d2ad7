"""Take a replica out of a finished run folder: as a model, or as what it writes."""
