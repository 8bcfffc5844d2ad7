"""Solve for secured parts that are linear in what the customer's side feeds them."""

import torch
from torch import Tensor, nn

from redteam.data.tokens import TokenRow
from redteam.inference.spans import run_span
from redteam.plugin.attack import Attack
from redteam.plugin.results import Blueprint, Control, Replica
from redteam.plugin.trial import Trial
from redteam.release.checkpoint import Release
from redteam.release.partition import EMBEDDINGS, Span
from redteam.solving.head import solve_head
from redteam.training.replica import TrainableReplica
from redteam.training.stored import save_replica
from redteam.training.warm_start import earlier_starts
from redteam.victim.adapter import VictimAdapter

_ROW = 512  # positions in a query
_LOUD = 1024.0  # a power of two: it lifts weights above a bias's rounding, and divides out exactly


class LinearSolve(Attack):
    """Solve for a projection or the embeddings where input and output are visible, and for a head."""

    name = "linear-solve"
    starts_from = ("skip",)

    def inapplicable(self, release: Release) -> str | None:
        if release.partition.taylor:
            return "A TaylorMLP release has no secured projection to query. taylor-inversion solves it."
        if release.partition.secures_everything:
            return "With everything secured, no part has a visible input."
        if release.exposed_projections or _tables_alone(release) or release.partition.secured.head:
            return None
        return "The head is public, and no secured matrix or table has a visible input and output."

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
        tensors = {name: parameter.detach().cpu() for name, parameter in replica.parameters.items()}
        del replica  # the head needs the room
        ties = victim.architecture.ties
        tied = next(
            (tensors[name] for name in ties.values() if name in tensors and _tables_alone(release)), None
        )
        head = solve_head(victim, trial, tied)
        if head is None:
            return save_replica(trial, tensors, f"solved for {', '.join(solved)}")
        # Tied to embeddings that can't be read on their own, the matrix gives those too, up to a gain.
        tensors |= {ties.get(name, name): tensor for name, tensor in head.tensors.items()}
        solution = head.solution
        detail = f"the relative error on fresh queries is {solution.error:.2g}"
        control = Control(name="solution", held=solution.kind == "exact", detail=detail)
        saved = save_replica(trial, tensors, f"solved for {', '.join([*solved, solution.part])}", head.flops)
        return saved.replace(controls=[control] if _head_alone(release) else [], solutions=[solution])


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
