"""Read the token and position tables from what leaves the lowest span.

Where the tables are a span by themselves, that is exact. Behind layers, each token's mean output is a table
that already holds what those layers do to the token alone, which leaves a student only the context to learn.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from redteam.data.tokenization import opening_tokens
from redteam.data.tokens import TokenRow
from redteam.inference.loading import set_tensor
from redteam.inference.spans import run_span
from redteam.plugin.results import Solution
from redteam.plugin.trial import Trial
from redteam.release.checkpoint import Release
from redteam.release.partition import EMBEDDINGS, Span
from redteam.solving.fit import TOLERANCE
from redteam.victim.adapter import VictimAdapter

_ALONE = Span(first=EMBEDDINGS, last=EMBEDDINGS)
_EXACT_ROW, _ROW, _LONG_ROWS = 512, 64, 16
_MOST_PASSES, _QUERY_SHARE = 8, 0.25
_VICTIM_SHARE = 0.2  # the victim's FLOPs are not charged, but an audit waits for them
_OUTLIER = 2.0  # times the median size: such a position is an attention sink, and says little of its token


class ReadTables(NamedTuple):
    tensors: dict[str, Tensor]
    solution: Solution
    flops: float


def tables_alone(release: Release) -> bool:
    return _ALONE in release.partition.spans and _only_tables(release)


def solve_tables(victim: VictimAdapter, seed: int) -> ReadTables:
    """The output is scale × tokens[t] + positions[p]. Fixing positions[0] at zero changes no sum."""
    tables, context = _Tables(victim, _ALONE), victim.architecture.context
    length = context if tables.position_name else min(context, _EXACT_ROW)
    (offsets,) = tables.outputs(torch.zeros((1, length), dtype=torch.long))
    offsets = offsets - offsets[0]
    rows = torch.arange(victim.architecture.vocabulary).split(length)
    tokens = torch.cat([tables.outputs(ids[None])[0] - offsets[: len(ids)] for ids in rows])
    return tables.checked(tokens, offsets, "reading each token's output", 0, seed)


def read_tables(victim: VictimAdapter, trial: Trial) -> ReadTables | None:
    """None unless the lowest span is whole layers from the first up, and the queries cover the vocabulary."""
    architecture, span = victim.architecture, victim.partition.spans[0]
    if span.parts or span.first > 0 or not 0 <= span.last < architecture.layer_count:
        return None
    if not _only_tables(victim.release):
        return None
    tables, vocabulary = _Tables(victim, span), int(architecture.vocabulary)
    opening = opening_tokens(victim.tokenizer)
    skipped = max(1, len(opening))
    queries = int(_QUERY_SHARE * victim.queries_left) - _LONG_ROWS - 1
    wanted = max(_ROW, int(trial.training_rows().mean_length), math.ceil(vocabulary / max(queries, 1)))
    length = min(architecture.context - skipped, wanted)
    count = math.ceil(vocabulary / length)
    one_pass = 2 * vocabulary * architecture.multiplied(architecture.between(0, span.last))
    passes = min(max(1, round(_VICTIM_SHARE * trial.budget.flops / one_pass)), _MOST_PASSES, queries // count)
    if passes < 1:
        return None

    random = torch.Generator().manual_seed(trial.seed)

    def opened(rows: Tensor) -> Tensor:
        first = torch.randint(vocabulary, (len(rows), skipped), generator=random)
        first[:, : len(opening)] = torch.tensor(opening, dtype=torch.long)
        return torch.cat([first, rows], 1)

    orders = [torch.randperm(count * length, generator=random) % vocabulary for _ in range(passes)]
    rows = opened(torch.cat(orders).view(-1, length))
    tokens = _token_means(tables, rows, skipped)
    positions, read = None, rows.numel()
    if tables.position_name:
        shape = (_LONG_ROWS, architecture.context - skipped)
        rows = opened(torch.randint(vocabulary, shape, generator=random))
        positions, read = (tables.outputs(rows) - tokens[rows]).mean(0), read + rows.numel()
    flops = 4 * read * architecture.stream_width
    return tables.checked(tokens, positions, "each token's mean output", flops, trial.seed)


def _token_means(tables: "_Tables", rows: Tensor, skipped: int) -> Tensor:
    """With a position table, each position's typical output is taken out first."""
    vocabulary, width = tables.shape
    sums, weights = torch.zeros(vocabulary, width), torch.zeros(vocabulary)
    drift, typical = None, None
    for some in rows.split(256):
        outputs, ids = tables.outputs(some)[:, skipped:], some[:, skipped:].flatten()
        if drift is None or typical is None:
            means = outputs.median(0).values
            drift = (means - means.mean(0)) * bool(tables.position_name)
            typical = outputs.norm(dim=-1).median()
        outputs = (outputs - drift).flatten(0, 1)
        excess = outputs.norm(dim=1) / typical
        # An outlier counts only for a token that has nothing else, and then at a bounded size.
        weight = torch.where(excess > _OUTLIER, 1e-3, 1.0)
        sums.index_add_(0, ids, outputs * (weight * (2 * _OUTLIER / excess).clamp(max=1))[:, None])
        weights.index_add_(0, ids, weight)
    return sums / weights[:, None]


def _only_tables(release: Release) -> bool:
    """Whether the first layer's input is a token's row, and at most a position's row beside it."""
    architecture = release.architecture
    tensors = architecture.between(EMBEDDINGS, EMBEDDINGS)
    return architecture.tables.issuperset(tensors) and len(tensors) <= 2


class _Tables:
    def __init__(self, victim: VictimAdapter, span: Span) -> None:
        self._victim, self._span, architecture = victim, span, victim.architecture
        model = architecture.skeleton(torch.float32)
        names, table = architecture.between(EMBEDDINGS, EMBEDDINGS), model.get_input_embeddings()
        self.token_name = next(n for n in names if model.get_submodule(n.rpartition(".")[0]) is table)
        self.position_name = next((name for name in names if name != self.token_name), None)
        self.shape = architecture.shapes[self.token_name]
        for name in names:
            filled = torch.full(architecture.shapes[name], float(name == self.token_name))
            set_tensor(model, name, filled, torch.device("cpu"))
        first_token = torch.zeros((1, 1), dtype=torch.long)
        self._scale = run_span(model, architecture, _ALONE, first_token).leaving[0][0, 0]

    def outputs(self, rows: Tensor) -> Tensor:
        answers = self._victim.ask([TokenRow(row) for row in rows.tolist()])
        return torch.cat([answers.crossing(b, self._span).leaving[0].float().cpu() for b in answers.blocks()])

    def checked(
        self, tokens: Tensor, positions: Tensor | None, method: str, flops: float, seed: int
    ) -> ReadTables:
        """The tables that give these outputs, and how well they give those of a fresh row."""
        architecture, tensors = self._victim.architecture, {self.token_name: tokens / self._scale}
        shape = (1, min(architecture.context, _ROW))
        fresh = torch.randint(len(tokens), shape, generator=torch.Generator().manual_seed(seed + 1))
        given, (true,) = tokens[fresh[0]], self.outputs(fresh)
        if self.position_name and positions is not None:
            tensors[self.position_name] = table = torch.zeros(architecture.shapes[self.position_name])
            table[len(table) - len(positions) :] = positions  # OPT leaves its first rows unused
            given = given + positions[: len(given)]
        error = ((given - true).norm(dim=1) / true.norm(dim=1).clamp(min=1e-30)).clamp(max=1).mean().item()
        is_exact = self._span == _ALONE and error <= TOLERANCE
        solution = Solution(
            part="the embeddings",
            method=method,
            kind="exact" if is_exact else "start",
            error=error,
            tensors=tuple(tensors) if is_exact else (),
        )
        return ReadTables(tensors, solution, flops)
