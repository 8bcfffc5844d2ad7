"""Take a partition apart into problems that train alone, and size each one's student to its budget."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from redteam.inference.loading import load_model
from redteam.inference.spans import run_span
from redteam.plugin.replica_layout import ReplicaLayout
from redteam.plugin.results import Blueprint
from redteam.plugin.trial import Trial
from redteam.release.architecture import Architecture
from redteam.release.checkpoint import Release
from redteam.release.partition import EMBEDDINGS, Span
from redteam.training.replica import RandomInit, Start, layered, only
from redteam.training.warm_start import NeighbourLayers
from redteam.victim.adapter import VictimAdapter

Depth = int | Literal["auto", "all"]
MAX_PROBLEMS = 4
"""Each has a search of its own, whose runs must be long enough to tell rates apart."""
_TOKENS_A_DIMENSION = 200  # that a student needs for each of its layers, before another layer pays


class Problem(NamedTuple):
    spans: tuple[Span, ...]
    students: tuple[Span, ...]
    """The stretch of the replica that trains in place of each span."""
    idle: Start
    """The spans' other layers, which pass their input on unchanged."""
    depth: int | None = None
    """Set where some layers are idle."""

    def name(self, architecture: Architecture) -> str:
        words = {EMBEDDINGS: "embeddings", architecture.layer_count: "head"}
        ends = dict.fromkeys((self.spans[0].first, self.spans[-1].last))
        return " to ".join(words.get(place, f"layer {place}") for place in ends)


def apart(blueprint: Blueprint, release: Release) -> Blueprint:
    """Untie a secured table from its head, so that each belongs to its own span, unless both are solved."""
    ties, secured = release.architecture.ties, release.partition.tensors
    twins = {twin for twin, table in ties.items() if table in secured and table not in blueprint.frozen}
    return blueprint.replace(replaced=tuple(sorted(twins.union(blueprint.replaced))))


def open_spans(release: Release, blueprint: Blueprint) -> list[Span]:
    """Those that have something left to train."""
    return [s for s in release.partition.spans if ReplicaLayout.of(release, blueprint, [s]).trainable_size]


def grouped(spans: Sequence[Span], top: int) -> list[tuple[Span, ...]]:
    """Where there are too many, neighbours share a problem. The two ends, being unlike them, never do."""
    bottom = [(span,) for span in spans if span.first <= 0 and not span.parts][:1]
    head = [(span,) for span in spans[len(bottom) :] if span.last == top]
    middle = [span for span in spans if (span,) not in bottom + head]
    count = min(len(middle), MAX_PROBLEMS - len(bottom) - len(head))
    shares = np.array_split(range(len(middle)), count) if middle else []
    return [*bottom, *(tuple(middle[index] for index in share) for share in shares), *head]


def affordable_depth(architecture: Architecture, flops: float) -> int:
    """On a small budget, a few layers that see many tokens beat many that see few."""
    layers = architecture.multiplied(architecture.between(0, architecture.layer_count - 1))
    tokens = flops / (6 * layers / architecture.layer_count)
    return max(1, round(math.sqrt(tokens / (_TOKENS_A_DIMENSION * architecture.stream_width))))


def sized(victim: VictimAdapter, trial: Trial, spans: tuple[Span, ...], depth: Depth) -> Problem:
    """A bottom span's student is its first layers, and any other's its last. `trial` has their budget."""
    architecture, top = victim.architecture, victim.architecture.layer_count
    if depth == "auto":
        depth = affordable_depth(architecture, trial.budget.flops / len(spans))
    silenced = NeighbourLayers(victim, "above", silenced=True)
    students, idle = [], []
    for span in spans:
        first, last = max(span.first, 0), min(span.last, top - 1)
        if depth == "all" or last - first < depth:
            students.append(span)
            continue
        if first == 0 and span.last < top:
            student, rest = span.replace(last=depth - 1), Span(first=depth, last=last)
        else:
            student, rest = span.replace(first=last - depth + 1), Span(first=first, last=last - depth)
        is_silent = _passes_input_on(victim, trial, silenced, rest)
        students.append(student if is_silent else span)
        idle += architecture.between(rest.first, rest.last) if is_silent else []
    return Problem(spans, tuple(students), only(silenced, idle), depth if idle and depth != "all" else None)


@torch.no_grad()
def _passes_input_on(victim: VictimAdapter, trial: Trial, silenced: Start, layers: Span) -> bool:
    """A layer that normalises its output doesn't, even with its projections at zero."""
    architecture, device, top = (
        victim.architecture,
        trial.hardware.torch_device,
        victim.architecture.layer_count,
    )
    weights = layered(silenced, RandomInit(architecture, victim.partition.tensors, 0), victim.public_weights)
    model = load_model(architecture, weights, device, torch.float32, resident_layers=0)
    entering = torch.randn(1, 4, architecture.stream_width, generator=torch.Generator().manual_seed(top))
    tokens = torch.zeros((1, 4), dtype=torch.long, device=device)
    (leaving,) = run_span(model, architecture, layers, tokens, entering.to(device)).leaving
    return torch.equal(leaving.cpu(), entering)
