"""What every stage of an audit shares: the victim, the inputs, and the store."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from redteam.execution.job import Executor
from redteam.plugin.attack import Attack
from redteam.plugin.trial import Input
from redteam.records import digest
from redteam.release.checkpoint import Checkpoint
from redteam.runner.setup import Setup
from redteam.store import Store, plugin_digest
from redteam.victim.oracle import Oracle


@dataclass(frozen=True)
class Workspace:
    setup: Setup
    checkpoint: Checkpoint
    oracle: Oracle
    store: Store
    inputs: dict[str, Input]
    prior: Mapping[str, Tensor] | None
    executor: Executor

    def inputs_of(self, attack: Attack) -> dict[str, Input]:
        return {name: given for name, given in self.inputs.items() if name in (*attack.needs, *attack.uses)}

    def place(self, section: str, *parts: object) -> Path:
        """Nothing is reused across models, devices, data types or versions of the code."""
        return self.store.place(section, self.oracle.key, parts)


def attack_digest(attack: Attack) -> str:
    """An attack's name, settings and code, so that editing a plug-in repeats its trials."""
    return digest(attack.name, attack, plugin_digest(type(attack)))
