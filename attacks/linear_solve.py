"""Solve for secured parts that are linear in what the customer's side feeds them."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from redteam.data.tokens import TokenRow
from redteam.inference.spans import run_span
from redteam.plugin.attack import Attack
from redteam.plugin.results import Blueprint, Control, Replica
from redteam.plugin.trial import Trial
from redteam.release.checkpoint import Release
from redteam.release.forward import head_logits
from redteam.release.partition import EMBEDDINGS, Span
from redteam.training.losses import kl_divergence
from redteam.training.replica import TrainableReplica
from redteam.training.stored import save_replica
from redteam.training.warm_start import earlier_starts
from redteam.victim.adapter import VictimAdapter

_ROW = 512  # positions in a query
_SOLVED_KL = 0.05
_REPEATS = 200  # for logit noise of scale 1: enough to bring its KL well under _SOLVED_KL
_LOUD = 1024.0  # a power of two: it lifts weights above a bias's rounding, and divides out exactly


class LinearSolve(Attack):
    """Solve exactly for a projection, the embeddings or the head, where its input and output are visible."""

    name = "linear-solve"
    starts_from = ("skip",)

    def inapplicable(self, release: Release) -> str | None:
        if release.partition.taylor:
            return "A TaylorMLP release has no secured projection to query. taylor-inversion solves it."
        if release.exposed_projections or _tables_alone(release) or _head_alone(release):
            return None
        return "No secured part is one linear map or table with visible input and output."

    def run(self, victim: VictimAdapter, trial: Trial) -> Replica:
        release = victim.release
        replica = TrainableReplica(victim, trial, Blueprint(seed=trial.seed), spans_only=True)
        replica.reset(earlier_starts(trial).get("skip", {}))  # for the parts that can't be solved
        solved = [
            name.removeprefix(f"{victim.architecture.layers_path}.") for name in release.exposed_projections
        ]
        with torch.no_grad():
            for name in release.exposed_projections:
                _solve_projection(victim, name, replica.parameters)
            if _tables_alone(release):
                _solve_tables(victim, replica)
                solved.append("the embeddings")
        controls = []
        if _head_alone(release):
            controls.append(_solve_head(victim, replica, trial.seed))
            solved.append("the head")
        saved = save_replica(trial, replica.parameters, f"solved for {', '.join(solved)}")
        return saved.replace(controls=controls)


def _tables_alone(release: Release) -> bool:
    architecture, span = release.architecture, Span(first=EMBEDDINGS, last=EMBEDDINGS)
    tensors = architecture.between(EMBEDDINGS, EMBEDDINGS)
    return span in release.partition.spans and architecture.tables.issuperset(tensors)


def _head_alone(release: Release) -> bool:
    count = release.architecture.layer_count
    return Span(first=count, last=count) in release.partition.spans


def _solve_projection(victim: VictimAdapter, name: str, parameters: dict[str, nn.Parameter]) -> None:
    """Zero gives the bias, and each unit vector a column of the matrix."""
    transposed = name in victim.architecture.transposed
    inputs = victim.architecture.shapes[f"{name}.weight"][0 if transposed else 1]
    probes = torch.cat([torch.zeros(1, inputs), _LOUD * torch.eye(inputs)])
    outputs = torch.cat([victim.projection_output(name, row[None])[0].float() for row in probes.split(_ROW)])
    columns = (outputs[1:] - outputs[0]) / _LOUD
    for leaf, value in (("weight", columns if transposed else columns.T), ("bias", outputs[0])):
        if f"{name}.{leaf}" in parameters:
            parameters[f"{name}.{leaf}"].copy_(value)


def _solve_tables(victim: VictimAdapter, replica: TrainableReplica) -> None:
    """The output is scale × tokens[t] + positions[p]. Fixing positions[0] at zero changes no sum."""
    architecture, model, span = victim.architecture, replica.model, Span(first=EMBEDDINGS, last=EMBEDDINGS)
    device, table = replica.hardware.torch_device, model.get_input_embeddings().weight

    def ask(rows: list[list[int]]) -> Tensor:
        answers = victim.ask([TokenRow(row) for row in rows])
        return answers.crossing(range(len(rows)), span).leaving[0].float()

    learned = [replica.parameters[name] for name in architecture.between(EMBEDDINGS, EMBEDDINGS)]
    for parameter in learned:
        parameter.fill_(float(parameter is table))
    first_token = torch.zeros((1, 1), dtype=torch.long, device=device)
    (scale,) = run_span(model, architecture, span, first_token).leaving
    positions = next((parameter for parameter in learned if parameter is not table), None)
    length = architecture.context if positions is not None else min(architecture.context, _ROW)
    offsets = ask([[0] * length])[0]
    offsets = offsets - offsets[0]
    if positions is not None:
        positions[len(positions) - length :] = offsets  # OPT leaves its first rows unused
    for ids in torch.arange(len(table)).split(length):
        table[ids] = (ask([ids.tolist()])[0] - offsets[: len(ids)]) / scale[0, 0]


def _solve_head(victim: VictimAdapter, replica: TrainableReplica, seed: int) -> Control:
    """Least squares from normalised inputs to logits, in which the matrix absorbs the norm's gain.

    Tied to embeddings that can't be read on their own, the matrix gives those too, up to that gain.
    """
    architecture, model = victim.architecture, replica.model
    span = Span(first=architecture.layer_count, last=architecture.layer_count)
    head, device = model.get_output_embeddings(), replica.hardware.torch_device
    tied = head.weight is model.get_input_embeddings().weight
    known = tied and (not head.weight.requires_grad or _tables_alone(victim.release))
    length, random = min(architecture.context, _ROW), torch.Generator().manual_seed(seed)

    needed = 1 if known else math.ceil(2 * architecture.stream_width / length)
    wanted = math.ceil(_REPEATS * victim.partition.secured.logit_noise**2)
    repeats = max(1, min(wanted, victim.queries_left // (needed + 1)))

    def averaged(row: Tensor) -> Tensor:
        """Each query draws its own noise, so asking again wears it down."""
        return reduce(torch.add, (victim.span_output(span, row)[0][0] for _ in range(repeats))) / repeats

    def ask(rows: int) -> tuple[Tensor, Tensor]:
        noise = torch.randn(rows, length, architecture.stream_width, generator=random)
        inputs = noise.to(device, replica.hardware.training_dtype).float()
        return inputs, torch.cat([averaged(row[None]) for row in inputs])

    def features(inputs: Tensor) -> Tensor:
        tokens = torch.zeros(inputs.shape[:2], dtype=torch.long, device=device)
        return run_span(model, architecture, span, tokens, inputs).leaving[0].flatten(0, 1)

    def error(inputs: Tensor, logits: Tensor) -> Tensor:
        given = head_logits(model, features(inputs).to(head.weight.dtype)).float()
        return kl_divergence(given, logits) / len(logits)

    inputs, logits = ask(needed)
    names = [name for name in architecture.between(span.first, span.last) if name in replica.parameters]
    vectors = {name: replica.parameters[name] for name in names if replica.parameters[name].ndim == 1}
    if known:  # only the norm is left to find
        _fit(list(vectors.values()), lambda: error(inputs, logits))
    with torch.no_grad():
        if not known:
            for name, vector in vectors.items():
                # LayerNorm's output sums to zero. A bias restores that direction, to carry the true bias.
                if name.endswith("bias") and vector is not head.bias:
                    vector.fill_(1)
            inverse = torch.linalg.pinv(features(inputs).double()).float()
            head.weight.copy_(inverse.mm(_before_capping(model, logits)).T)
        left = error(*ask(1)).item()
    return Control(name="solution", held=left < _SOLVED_KL, detail=f"a fresh query's KL is {left:.2g}")


def _before_capping(model: Any, logits: Tensor) -> Tensor:
    """Undo the soft cap or scale that the family applies after the matrix."""
    if cap := getattr(model.config, "final_logit_softcapping", None):
        uncapped: Tensor = cap * (logits / cap).clamp(-0.9999, 0.9999).atanh()
        return uncapped
    head = model.get_output_embeddings()
    probe = torch.ones(1, head.weight.shape[1], device=logits.device)
    scaled: Tensor = logits * head(probe).norm() / head_logits(model, probe).norm()
    return scaled


def _fit(parameters: list[nn.Parameter], loss: Callable[[], Tensor]) -> None:
    optimiser = torch.optim.LBFGS(parameters, max_iter=100, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        value = loss()
        for parameter, gradient in zip(parameters, torch.autograd.grad(value, parameters), strict=True):
            parameter.grad = gradient
        return value.detach()

    optimiser.step(closure)
