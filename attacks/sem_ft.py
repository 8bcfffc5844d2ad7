"""SEM, then FT-all."""

from pydantic import Field

from redteam.errors import RedteamError
from redteam.plugin.trial import Trial
from redteam.release.checkpoint import Release
from redteam.training.replica import Start
from redteam.training.warm_start import earlier_starts
from redteam.victim.adapter import VictimAdapter

from .ft_all import FtAll
from .sem import Sem


class SemFt(FtAll):
    """Run FT-all from SEM's replica, with a budget of its own, to mend what SEM's errors do downstream."""

    name = "sem-ft"
    reference = ""
    starts_from = ("sem",)

    learning_rate: float = Field(default=1e-3, ge=0)

    def inapplicable(self, release: Release) -> str | None:
        return Sem().inapplicable(release)

    def starts(self, victim: VictimAdapter, trial: Trial) -> dict[str, Start]:
        if "sem" not in trial.earlier:
            raise RedteamError("sem-ft starts from sem, which its stage does not list.")
        return earlier_starts(trial)
