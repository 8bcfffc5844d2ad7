"""The command line: parse, call the public function, render."""

from redteam.cli.app import main

__all__ = ["main"]
