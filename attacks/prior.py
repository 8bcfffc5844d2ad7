"""Start from a public relative of the victim."""

from pydantic import Field

from redteam.plugin.results import Blueprint, Replica
from redteam.plugin.trial import Trial
from redteam.release.checkpoint import Release, open_checkpoint
from redteam.training.replica import earlier_weights, layered, only, with_twins
from redteam.training.warm_start import freezing, solved_tensors
from redteam.victim.adapter import VictimAdapter

from .sem import Sem


class Prior(Sem):
    """Take the secured parts from a public base model or sibling (--prior), and refine them by SEM."""

    name = "prior"
    reference = ""
    starts_from = ("linear-solve",)
    needs = ("prior",)

    learning_rate: float = Field(default=3e-4, ge=0)

    def inapplicable(self, release: Release) -> str | None:
        return None

    def equals_baseline(self, release: Release) -> bool:
        return release.partition.secures_everything

    def run(self, victim: VictimAdapter, trial: Trial) -> Replica:
        architecture = victim.architecture
        weights = with_twins(open_checkpoint(trial.inputs["prior"].path, "all").weights, architecture)
        solved = only(earlier_weights(trial, architecture), solved_tensors(trial, exact=True))
        return self.match_spans(victim, trial, {"prior": layered(solved, weights)})

    def blueprint(self, victim: VictimAdapter, trial: Trial) -> Blueprint:
        """The prior's own head is a better start than one that is right only up to a square matrix."""
        solved = solved_tensors(trial, exact=True)
        return freezing(Blueprint(seed=trial.seed), victim.release, solved, False)
