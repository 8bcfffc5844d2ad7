"""Attribute inference."""

from .attack import Aia

__all__ = ["Aia"]
