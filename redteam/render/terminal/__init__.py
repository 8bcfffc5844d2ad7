"""Reports for the terminal."""

from redteam.render.terminal.certificate import certificate_report

__all__ = ["certificate_report"]
