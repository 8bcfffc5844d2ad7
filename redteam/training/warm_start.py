"""Where a replacement can begin, made from public weights and earlier replicas."""

from typing import Literal

import torch
from torch import Tensor

from redteam.plugin.trial import Trial
from redteam.release.shards import LazyTensors
from redteam.training.recipe import Recipe
from redteam.training.replica import ShippedEntries, Start
from redteam.training.stored import StoredWeights
from redteam.victim.adapter import VictimAdapter

RANDOM: dict[str, Start] = {"random": {}}


class NeighbourLayers(LazyTensors):
    """Each secured tensor as a copy of the same one in the nearest public layer, preferring `side`.

    With `silenced`, the projections that write to the residual stream are zero. The layer then passes its
    input on unchanged, and the rest of it has the scale that the model's activations call for.
    """

    def __init__(self, victim: VictimAdapter, side: Literal["above", "below"], silenced: bool) -> None:
        architecture, self._public = victim.architecture, victim.public_weights
        self._shapes = architecture.shapes
        self.sources: dict[str, str | None] = {}
        """The public tensor that each is copied from; None for zeros."""
        self.names = self.sources
        sign = 1 if side == "above" else -1
        for name in victim.partition.tensors:
            layer = architecture.places[name]
            if not 0 <= layer < architecture.layer_count:
                continue
            nearest = sorted(
                range(architecture.layer_count), key=lambda n: (sign * (layer - n) > 0, abs(n - layer))
            )
            twins = (
                architecture.layer_prefix(n) + name.removeprefix(architecture.layer_prefix(layer))
                for n in nearest
            )
            twin = next(
                (t for t in twins if t in self._public and self._shapes[t] == self._shapes[name]), None
            )
            if silenced and name in architecture.residual_outputs:
                self.sources[name] = None
            elif twin:
                self.sources[name] = twin

    def __getitem__(self, name: str) -> Tensor:
        source = self.sources[name]
        return torch.zeros(self._shapes[name]) if source is None else self._public[source]


def earlier_starts(trial: Trial) -> dict[str, Start]:
    return {name: StoredWeights(replica.weights) for name, replica in trial.earlier.items()}


def starts_for(victim: VictimAdapter, trial: Trial, recipe: Recipe) -> dict[str, Start]:
    """The starts for the search to choose between. Without a search, the last one is taken."""
    if not recipe.warm_start:
        return RANDOM
    neighbours = NeighbourLayers(victim, "above", silenced=True)
    if not neighbours:
        return RANDOM | earlier_starts(trial)
    shipped = ShippedEntries(victim)
    # Where skip only dropped the secured parts, its replica is this start, and trying it again is waste.
    others = {
        name: start
        for name, start in earlier_starts(trial).items()
        if name != "skip"
        or not all(torch.equal(start[n], shipped.put_into(n, neighbours[n].float())) for n in neighbours)
    }
    return {"neighbour": neighbours} | others
