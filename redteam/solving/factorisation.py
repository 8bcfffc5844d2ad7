"""Find the head up to a square matrix from logits alone (Carlini et al., arXiv 2403.06634).

Logits are the head's matrix times hidden states, so they span its columns. A few of the logits give each
position's coordinates in that span, and a second pass regresses all of them on those. Neither pass holds
more than a chunk of whole logits.
"""

import math
from collections.abc import Iterator
from itertools import chain, cycle, islice

import torch
from torch import Tensor

from redteam.data.tokens import TokenRow
from redteam.plugin.trial import Trial
from redteam.release.architecture import Architecture
from redteam.release.partition import EMBEDDINGS
from redteam.solving.allowance import Allowance
from redteam.solving.head_replica import HeadReplica, svd_flops
from redteam.victim.adapter import VictimAdapter
from redteam.victim.answers import Answers

_FEWEST_POSITIONS, _MOST_POSITIONS, _COLUMNS = 3, 16, 2  # times the width
_RIDGE = 1e-4
_MOST_SHARE = 0.2
_LARGEST_COORDINATES = 3.0


def can_factorise(architecture: Architecture, trial: Trial) -> bool:
    """Whether the logits tell anything of the head, and finding it leaves most of the budget."""
    vocabulary, width = architecture.vocabulary, architecture.width
    least = (2 * _FEWEST_POSITIONS + 4) * vocabulary * width**2 + 16 * svd_flops(width, width)
    return bool(vocabulary > width and least <= _MOST_SHARE * trial.budget.flops)


def factorise_logits(
    victim: VictimAdapter, trial: Trial, head: HeadReplica, allowance: Allowance, precise: bool
) -> None:
    """Fill `head` through `ask` alone. Logits that are not `precise` take more rows, to average them."""
    architecture, span = victim.architecture, victim.partition.spans[-1]
    vocabulary, width, random = architecture.vocabulary, architecture.width, torch.Generator()
    columns = torch.randperm(vocabulary, generator=random.manual_seed(trial.seed))[: _COLUMNS * width]
    answers = victim.ask(_rows(trial, head, allowance, precise, victim.queries_left, random))

    sample = torch.cat([head.uncapped(logits[:, columns]) for logits in _logits(answers)]).double()
    if head.has_offset:
        sample -= sample.mean(0)
    positions, rank = len(sample), min(width, len(head.basis), *sample.shape)
    coordinates = head.svd(sample)[0][:, :rank] * math.sqrt(positions)
    # The first half of the rows is text, and its coordinates get the size of a norm's output.
    text = coordinates[: math.ceil(len(answers) / 2) * allowance.row_length]
    mixing = text.square().mean(0).sqrt()[:, None] * head.basis[:rank]
    if span.first != EMBEDDINGS:
        entering = (answers.crossing(block, span).entering for block in answers.blocks())
        normalised = [head.normalised(each.flatten(0, 1).float()) for each in entering if each is not None]
        predicted = _prediction(head, torch.cat(normalised).double(), coordinates)
        mixing = mixing if predicted is None else predicted

    weights = (head.product(coordinates, mixing) / positions).float()
    linear, offset, done = weights.new_zeros(vocabulary, weights.shape[1]), weights.new_zeros(vocabulary), 0
    for logits in map(head.uncapped, _logits(answers)):
        linear.addmm_(logits.T, weights[done : done + len(logits)])
        offset += logits.sum(0) / positions
        done += len(logits)
    head.flops += 2 * positions * linear.numel()
    head.set_map(linear, offset)


def _rows(
    trial: Trial, head: HeadReplica, allowance: Allowance, precise: bool, most: int, random: torch.Generator
) -> list[TokenRow]:
    """Text laid end to end, then as many rows of random tokens, which reach directions that text doesn't."""
    vocabulary, width, length = head.architecture.vocabulary, head.architecture.width, allowance.row_length
    # Kept back for the decompositions, and for the check on fresh logits.
    spare = allowance.flops - head.flops - 5 * svd_flops(width, width) - 4 * vocabulary * width**2
    spare -= svd_flops(_COLUMNS * width, _COLUMNS * width)
    affordable = spare / (2 * vocabulary * width + (6 * _COLUMNS**2 + 10) * width**2)
    wanted = 0 if precise else min(_MOST_POSITIONS * width, allowance.positions(), affordable)
    fewest = max(2, math.ceil(_FEWEST_POSITIONS * width / length))
    count = min(max(fewest, min(int(wanted / length), allowance.queries)), max(most, 1))
    text = chain.from_iterable(row.tokens for row in cycle(trial.training_rows()))
    rows = [list(islice(text, length)) for _ in range(math.ceil(count / 2))]
    rows += torch.randint(vocabulary, (count // 2, length), generator=random).tolist()
    return [TokenRow(row) for row in rows]


def _logits(answers: Answers) -> Iterator[Tensor]:
    return chain.from_iterable(map(answers.logits, answers.blocks()))


def _prediction(head: HeadReplica, normalised: Tensor, coordinates: Tensor) -> Tensor | None:
    """Ridge regression from what enters the span, so that layers which do nothing are a good start.

    None where it predicts some direction so weakly that the head would need huge inputs to give it.
    """
    if head.has_offset:
        normalised = normalised - normalised.mean(0)
    gram = head.product(normalised.T, normalised)
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    regression = head.product(head.inverse(gram), head.product(normalised.T, coordinates))
    # The coordinates are white, so the inverse's singular values are the sizes of those inputs.
    needed = head.svd(regression)[1].pow(-2).sum().div(len(regression)).sqrt()
    return regression.T if needed <= _LARGEST_COORDINATES else None
