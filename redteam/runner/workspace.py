"""What every stage of an audit shares: the victim, the inputs, and the store."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from redteam.hardware import GB
from redteam.pinning import require_unchanged
from redteam.plugin.attack import Attack
from redteam.plugin.trial import Input
from redteam.records import digest
from redteam.release.checkpoint import Checkpoint, Release
from redteam.runner.inputs import open_inputs
from redteam.runner.setup import Setup
from redteam.store import Store, plugin_digest
from redteam.victim.cache import AnswerCache
from redteam.victim.oracle import Oracle


@dataclass(frozen=True)
class Workspace:
    checkpoint: Checkpoint
    oracle: Oracle
    store: Store
    inputs: dict[str, Input]
    prior: Mapping[str, Tensor] | None

    @classmethod
    def open(cls, setup: Setup, checkpoint: Checkpoint, model_digest: str, prior: Checkpoint | None) -> Self:
        checkpoint.require_tokenizer()
        require_unchanged()  # a file that has appeared since the hashing may have shaped the tokenizer
        store, budget = Store(setup.options.out), setup.options.answer_cache
        cache = AnswerCache(store.private / "answers", None if budget is None else budget * GB)
        oracle = Oracle(checkpoint, model_digest, setup.hardware, cache)
        return cls(checkpoint, oracle, store, open_inputs(setup, prior), prior.weights if prior else None)

    @property
    def release(self) -> Release:
        return self.checkpoint.release

    def inputs_of(self, attack: Attack) -> dict[str, Input]:
        return {name: given for name, given in self.inputs.items() if name in (*attack.needs, *attack.uses)}

    def place(self, section: str, *parts: object) -> Path:
        """Nothing is reused across models, devices, data types or versions of the code."""
        return self.store.place(section, self.oracle.key, parts)


def attack_digest(attack: Attack) -> str:
    """An attack's name, settings and code, so that editing a plug-in repeats its trials."""
    return digest(attack.name, attack, plugin_digest(type(attack)))
