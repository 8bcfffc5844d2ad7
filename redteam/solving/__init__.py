"""Secured parts that a thief can work out from queries, with no training."""
