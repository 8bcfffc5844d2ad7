"""The part of an attack's budget that solving the head may spend on wearing down noise and rounding."""

from redteam.plugin.trial import Trial
from redteam.release.partition import EMBEDDINGS
from redteam.victim.adapter import VictimAdapter

_QUERY_SHARE, _FLOP_SHARE = 0.25, 0.05
_VICTIM_SHARE = 0.15  # the victim's FLOPs are not charged, but an audit waits for them
_ROW = 256


class Allowance:
    def __init__(self, victim: VictimAdapter, trial: Trial) -> None:
        self._victim, self._budget = victim, trial.budget.flops
        self._kept = victim.queries_left - int(_QUERY_SHARE * victim.queries_left)
        self.flops = _FLOP_SHARE * trial.budget.flops
        self.row_length = min(victim.architecture.context, _ROW)
        self.noise = 2 * victim.partition.secured.logit_noise**2
        """The variance of the Laplace noise on each logit."""

    @property
    def queries(self) -> int:
        return self._victim.queries_left - self._kept

    def positions(self, first: int = EMBEDDINGS) -> int:
        """How many are worth waiting for, where the victim runs them from the place `first` up."""
        architecture = self._victim.architecture
        weights = architecture.multiplied(architecture.between(first, architecture.layer_count))
        return int(_VICTIM_SHARE * self._budget / (2 * weights))
