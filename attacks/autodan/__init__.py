"""AutoDAN."""

from .attack import Autodan

__all__ = ["Autodan"]
