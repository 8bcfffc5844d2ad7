"""Measure how much of a semi-open language model a thief could rebuild."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from redteam.aliases import AliasFinder
from redteam.third_party import disable_telemetry

if TYPE_CHECKING:
    from redteam.certificate.record import Certificate
    from redteam.errors import RedteamError
    from redteam.plugin.attack import Attack
    from redteam.runner.audit import audit
    from redteam.scoring.adr import adr
    from redteam.victim.adapter import VictimAdapter

__version__ = "0.1.0"
__all__ = ["Attack", "Certificate", "RedteamError", "VictimAdapter", "__version__", "adr", "audit"]

# Resolved on first use, so that `redteam --help` and certificate readers never import torch.
_EXPORTS = {
    "Attack": "redteam.plugin.attack",
    "Certificate": "redteam.certificate.record",
    "RedteamError": "redteam.errors",
    "VictimAdapter": "redteam.victim.adapter",
    "adr": "redteam.scoring.adr",
    "audit": "redteam.runner.audit",
}

sys.meta_path.append(AliasFinder())
disable_telemetry()
# Huge pages for torch's large CPU tensors. Without them, page faults take a sixth of a training step.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'redteam' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)
