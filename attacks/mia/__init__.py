"""Membership inference."""

from .attack import Mia

__all__ = ["Mia"]
