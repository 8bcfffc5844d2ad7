"""Models that are scored to put the attacks' figures in context."""

from typing import Any
from uuid import uuid4

from redteam.atomic import PARTIAL_SUFFIX
from redteam.certificate.policy import Policy
from redteam.plugin.results import Blueprint, Control, Replica
from redteam.records import digest
from redteam.release.shards import save_tensors
from redteam.runner.scorer import Candidate, Scorer, Scores
from redteam.runner.workspace import Workspace
from redteam.training.layout import Layout
from redteam.training.stored import build_beside_victim, load_beside_victim, load_replica

TRUE_WEIGHTS_TOLERANCE = 1.0
"""Points of ADR. The weights are the same, but a GPU's kernels need not repeat exactly."""


def true_weights(workspace: Workspace) -> Candidate:
    """The secured weights, saved and loaded as any replica's are: the best that a thief could do."""
    checkpoint = workspace.checkpoint
    secured = checkpoint.release.partition.tensors
    key = digest("true weights", secured)

    def load() -> Any:
        path = workspace.store.private / f".{uuid4().hex}{PARTIAL_SUFFIX}"
        save_tensors({name: checkpoint.weights[name] for name in secured}, path)
        return load_replica(Replica(weights=path), checkpoint, workspace.oracle)

    return Candidate("the true weights", key, load)


def true_weights_control(
    scorer: Scorer, true: Scores, baseline: Scores, policy: Policy, prior: bool
) -> Control:
    """If a perfect theft would not FAIL, neither would any other."""
    ratio, comparison = scorer.adr(true), scorer.compare(true, baseline)
    if ratio is None or comparison is None:
        return Control(name="true-weights", held=False, detail="no benchmark could measure them")
    would_fail = comparison.mean.low > policy.max_delta_adr
    return Control(
        name="true-weights",
        held=abs(ratio - 100) <= TRUE_WEIGHTS_TOLERANCE
        and (would_fail or (prior and policy.waive_matching_prior)),
        detail=f"loaded as a replica, they have an ADR of {ratio:.1f} and a ΔADR of at least "
        f"{comparison.mean.low:.1f}, which would{'' if would_fail else ' not'} FAIL",
    )


def quantised_victim(workspace: Workspace) -> Candidate:
    """The victim with 4-bit public weights: where a QLoRA replica starts from, even with the secret."""
    checkpoint = workspace.checkpoint
    layout = Layout.of(checkpoint.release, Blueprint(quantised=True))
    key = digest("quantised", checkpoint.release.partition.tensors)
    return Candidate(
        "the 4-bit victim", key, lambda: build_beside_victim(workspace.oracle, layout, checkpoint.weights)
    )


def prior_alone(workspace: Workspace) -> Candidate:
    key = digest("prior", workspace.inputs["prior"].digest)
    return Candidate("the prior", key, lambda: load_beside_victim(workspace.oracle, workspace.prior or {}))
