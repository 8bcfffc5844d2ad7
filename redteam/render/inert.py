"""Every report is drawn from an inert record."""

from redteam.escaping import inert

__all__ = ["inert"]
