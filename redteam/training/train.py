"""Spend a trial's budget on a replica: a short search, then one long run whose best weights are kept."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from redteam.data.tokens import TokenRow
from redteam.errors import RedteamError
from redteam.hardware import Hardware
from redteam.plugin.replica_layout import DoesNotFitError, ReplicaLayout, fit_to_memory
from redteam.plugin.results import Blueprint, Choice, Milestone, Replica, Training
from redteam.plugin.trial import Precision, Trial
from redteam.release.checkpoint import Release
from redteam.training.loop import BatchSampler, RunState, TrainingLoop, default_batch_rows
from redteam.training.losses import MatchLogits, MatchReplies, Objective
from redteam.training.lr_search import best, first_choice, search, training_controls
from redteam.training.recipe import Distillation, Recipe
from redteam.training.replica import Start, TrainableReplica
from redteam.training.stored import REPLICA_FILE
from redteam.victim.adapter import VictimAdapter

PROBE_SHARES = (0.03, 0.06)
ENOUGH_PROBE_STEPS = 40
MAX_PROBE_STEPS = 200
EVALUATION_SHARE = 0.01
MAX_HELD_OUT_TOKENS = 65536
MILESTONES = (0.125, 0.25, 0.5, 1.0)
"""Shares of the long run at which it is evaluated."""


class TooSmallBudgetError(RedteamError):
    """Nothing is left to train on once the search is paid for."""


def train(
    victim: VictimAdapter,
    trial: Trial,
    objective: Objective,
    recipe: Recipe,
    rows: Sequence[TokenRow],
    starts: Mapping[str, Start],
    label: str,
    snapshots: bool = True,
) -> Replica:
    """Train on as many of `rows` as the budget pays for. `snapshots` keeps the weights at each milestone."""
    loop = _prepare(victim, trial, objective, recipe, rows)
    batches, budget = loop.batches, trial.budget.flops
    evaluation_flops = objective.forward_flops * int(loop.held_out.lengths.sum())
    searched: list[RunState] = []

    def flops(runs: Sequence[RunState]) -> float:
        return sum(r.tokens * objective.training_flops + len(r.evaluations) * evaluation_flops for r in runs)

    # Long enough to tell rates apart where the budget allows, but never a large part of it.
    low, high = (
        batches.steps_within(share * budget / objective.training_flops, MAX_PROBE_STEPS)
        for share in PROBE_SHARES
    )
    probe_steps = max(2, low, min(high, ENOUGH_PROBE_STEPS))

    def probe(choice: Choice) -> float | None:
        name = f"probe-{len(searched)}"
        trying = f"{label}: trying {choice.learning_rate:.1e} from {choice.start}"
        searched.append(loop.run(name, starts[choice.start], choice, probe_steps, {probe_steps}, trying))
        return None if searched[-1].diverged else searched[-1].evaluations[-1].loss

    probes = search(list(starts), recipe, probe) if recipe.search else []
    choice = best(probes).choice if probes else first_choice([*starts][-1], recipe)

    left = budget - flops(searched) - (len(MILESTONES) + 1) * evaluation_flops
    most = recipe.epochs and recipe.epochs * batches.per_epoch
    steps = batches.steps_within(left / objective.training_flops, most)
    if steps < 2:
        raise TooSmallBudgetError("The budget pays for fewer than two steps. Raise budget.training_tokens.")
    marks = {0, *(max(1, math.floor(share * steps)) for share in MILESTONES)}

    def snapshot(at: int) -> str | None:
        return f"step-{at}.safetensors" if snapshots and steps / 4 - 1 < at < steps else None

    def evaluated(run: RunState) -> None:
        if run.evaluations[-1] == min(run.evaluations, key=lambda evaluation: evaluation.loss):
            objective.replica.save(trial.folder / REPLICA_FILE)
        if name := snapshot(run.steps):
            objective.replica.save(trial.folder / name)

    run = loop.run("long", starts[choice.start], choice, steps, marks, f"{label}: training", evaluated)
    if not run.evaluations:
        raise RedteamError("The held-out loss is NaN or infinite before any training.")
    milestones = [
        Milestone(
            steps=mark.steps,
            queries=len(loop.held_out) + min(len(loop.training), mark.steps * batches.rows),
            flops=flops(searched) + mark.tokens * objective.training_flops + count * evaluation_flops,
            held_out_loss=mark.loss,
            snapshot=snapshot(mark.steps),
        )
        for count, mark in enumerate(run.evaluations, 1)
    ]
    training = Training(
        choice=choice,
        probes=tuple(probes),
        batch_rows=batches.rows,
        steps=run.steps,
        tokens=sum(each.tokens for each in (*searched, run)),
        milestones=tuple(milestones),
    )
    return Replica(
        weights=trial.folder / REPLICA_FILE,
        blueprint=objective.replica.blueprint,
        flops=flops([*searched, run]),
        method=f"{run.steps:,} steps at {choice.learning_rate:.1e} from {choice.start}",
        training=training,
        controls=training_controls(run, probes),
    )


def _prepare(
    victim: VictimAdapter, trial: Trial, objective: Objective, recipe: Recipe, rows: Sequence[TokenRow]
) -> TrainingLoop:
    """Ask the queries that the budget can use, and no more."""
    pool, held_out = trial.training_rows(), trial.held_out_rows()
    tokens = trial.budget.flops / objective.training_flops
    affordable = min(EVALUATION_SHARE * trial.budget.flops / objective.forward_flops, MAX_HELD_OUT_TOKENS)
    checks = victim.ask(held_out, max(2, int(affordable / held_out.mean_length)))
    # A fifth to spare, as the first rows may be shorter than the mean.
    training = victim.ask(rows, min(victim.queries_left, math.ceil(1.2 * tokens / pool.mean_length)))
    if not len(training):
        raise RedteamError("The budget leaves no queries to train on. Raise budget.queries.")
    batch_rows = recipe.batch_rows or default_batch_rows(tokens, pool.mean_length)
    batches = BatchSampler(training.lengths, batch_rows, trial.seed)
    return TrainingLoop(objective, recipe, batches, training, checks, trial.folder)


def attack_blueprint(precision: Precision, recipe: Distillation, public_trains: bool, seed: int) -> Blueprint:
    return Blueprint(
        public="frozen" if not public_trains else "full" if precision == "full" else "lora",
        quantised=precision == "4bit",
        lora_rank=recipe.lora_rank,
        seed=seed,
    )


def baseline_blueprint(
    release: Release, recipe: Distillation, hardware: Hardware, longest_row: int, seed: int
) -> Blueprint:
    """Full rank where that fits, and otherwise QLoRA with embeddings, norms and head trainable.

    Paging doesn't count as fitting: moving a whole model's optimiser state would outlast each step.
    """
    with suppress(DoesNotFitError):
        if not fit_to_memory(ReplicaLayout.of(release, Blueprint()), hardware, longest_row).paged:
            return Blueprint(seed=seed)
    return Blueprint(quantised=True, low_rank_secured=True, lora_rank=recipe.lora_rank, seed=seed)


def distil(
    victim: VictimAdapter,
    trial: Trial,
    recipe: Distillation,
    blueprint: Blueprint,
    label: str,
    starts: Mapping[str, Start],
) -> Replica:
    frozen_start = next(iter(starts.values())) if blueprint.low_rank_secured else None
    replica = TrainableReplica(victim, trial, blueprint, skips_frozen=True, frozen_start=frozen_start)
    objective = (
        MatchLogits(replica, recipe.positions == "replies") if recipe.loss == "kl" else MatchReplies(replica)
    )
    # Snapshots of a replica whose every weight trains would fill the disk.
    snapshots = not victim.partition.secures_everything
    return train(victim, trial, objective, recipe, trial.training_rows(), starts, label, snapshots)
