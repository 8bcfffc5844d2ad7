"""SEM (Huang et al.)."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from redteam.data.tokenization import opening_tokens
from redteam.data.tokens import TokenRow
from redteam.plugin.attack import Attack
from redteam.plugin.replica_layout import ReplicaLayout
from redteam.plugin.results import Blueprint, Replica
from redteam.plugin.trial import Precision, Trial
from redteam.release.checkpoint import Release
from redteam.release.partition import EMBEDDINGS, Span
from redteam.solving.tables import read_tables
from redteam.training.by_span import Part, train_by_span
from redteam.training.losses import MatchSpans
from redteam.training.recipe import Recipe
from redteam.training.replica import Start, TrainableReplica, layered
from redteam.training.span_problems import Problem, apart, grouped, open_spans, sized
from redteam.training.train import train
from redteam.training.warm_start import freezing, keeping_solved, starts_for
from redteam.victim.adapter import VictimAdapter
from redteam.victim.generated_queries import PerturbedQueries, usable_vocabulary

_ANSWERING_SHARE = 0.5
_TABLE_SHOWINGS = 16


class Sem(Attack, Recipe):
    """Train each secured span alone to give the output that the real one gives."""

    name = "sem"
    reference = "Huang et al., arXiv 2410.11182"
    starts_from: ClassVar[tuple[str, ...]] = ("skip", "linear-solve")

    learning_rate: float = Field(default=3e-3, ge=0)
    attention_rates: tuple[PositiveFloat, ...] = Field(default=(0.025, 0.3), min_length=1)
    vector_rate: PositiveFloat = 0.05
    error: Literal["robust", "mse"] = Field(
        default="robust", description="`robust` tames outsized positions."
    )
    first_weight: PositiveFloat = Field(default=4, description="How many positions a row's first counts as.")
    swapped: float = Field(
        default=0.5, ge=0, le=1, description="The share of a perturbed query that is random."
    )
    depth: PositiveInt | Literal["auto", "all"] = Field(
        default="auto", description="How many layers of a span train. `auto` grows with the budget."
    )
    read_table: bool = Field(
        default=True, description="Try each token's mean output from a bottom span as the embedding table."
    )

    def inapplicable(self, release: Release) -> str | None:
        if release.partition.secures_everything:
            return "With everything secured, only the logits are visible, and the baseline trains on those."
        return None

    def layout(self, release: Release, precision: Precision) -> ReplicaLayout:
        return ReplicaLayout.of(release, Blueprint(), spans_only=True)

    def run(self, victim: VictimAdapter, trial: Trial) -> Replica:
        return self.match_spans(victim, trial, starts_for(victim, trial, self))

    def match_spans(self, victim: VictimAdapter, trial: Trial, starts: Mapping[str, Start]) -> Replica:
        if not self.warm_start:
            return self._all_at_once(victim, trial, starts)
        release, blueprint = victim.release, self.blueprint(victim, trial)
        # Other starts have layers worth keeping, which work only with the table that they came with.
        from_nothing = "neighbour" in starts
        read = read_tables(victim, trial) if from_nothing and self.read_table else None
        if read:
            blueprint = _with_own_tables(blueprint, victim, trial, tuple(read.tensors))
            trial = trial.with_flops(trial.budget.flops - read.flops)
        groups = grouped(open_spans(release, blueprint), victim.architecture.layer_count)
        even = trial.with_flops(trial.budget.flops / len(groups))
        problems = [sized(victim, even, spans, self.depth if from_nothing else "all") for spans in groups]
        parts = [Part(problem, starts, self._row_count(victim, even, problem.spans)) for problem in problems]
        if read:
            parts[0] = _reading_tokens(parts[0], release, read.tensors)
        rows = self._queries(victim, trial, max(part.rows for part in parts))
        replica = train_by_span(victim, trial, self, blueprint, parts, self._objective, rows, self.name)
        return (
            replica.replace(flops=replica.flops + read.flops, solutions=[read.solution]) if read else replica
        )

    def blueprint(self, victim: VictimAdapter, trial: Trial) -> Blueprint:
        return apart(keeping_solved(Blueprint(seed=trial.seed), victim.release, trial), victim.release)

    def _all_at_once(self, victim: VictimAdapter, trial: Trial, starts: Mapping[str, Start]) -> Replica:
        """As published: every span in full, at one rate."""
        spans = victim.partition.spans
        replica = TrainableReplica(victim, trial, Blueprint(seed=trial.seed), spans_only=True)
        objective = MatchSpans(replica, spans, self.error, self.first_weight)
        rows = self._queries(victim, trial, self._row_count(victim, trial, spans))
        return train(victim, trial, objective, self, rows, starts, self.name)

    def _objective(self, replica: TrainableReplica, problem: Problem) -> MatchSpans:
        return MatchSpans(replica, problem.spans, self.error, self.first_weight, problem.students)

    def _row_count(self, victim: VictimAdapter, trial: Trial, spans: Sequence[Span]) -> int:
        """A new query must run through every layer below a span, so a high span repeats fewer of them."""
        rows, architecture = trial.training_rows(), victim.architecture
        below = sum(architecture.multiplied(architecture.between(EMBEDDINGS, span.last)) for span in spans)
        affordable = _ANSWERING_SHARE * trial.budget.flops / (2 * max(below, 1) * rows.mean_length)
        return min(max(len(rows), int(affordable)), trial.budget.queries) if self.swapped else len(rows)

    def _queries(self, victim: VictimAdapter, trial: Trial, count: int) -> Sequence[TokenRow]:
        rows, opening = trial.training_rows(), opening_tokens(victim.tokenizer)
        if not self.swapped:
            return rows
        return PerturbedQueries(rows, count, self.swapped, usable_vocabulary(victim), opening, trial.seed)


def _with_own_tables(
    blueprint: Blueprint, victim: VictimAdapter, trial: Trial, tables: tuple[str, ...]
) -> Blueprint:
    """The tables stay as read, unless they are secured and the budget shows each of their rows many times."""
    architecture, release = victim.architecture, victim.release
    trained = architecture.multiplied(architecture.between(0, victim.partition.spans[0].last))
    shown = trial.budget.flops / len(victim.partition.spans) / (6 * trained) / architecture.vocabulary
    trains = victim.partition.secured.embeddings and shown >= _TABLE_SHOWINGS
    frozen = (*blueprint.frozen, *(() if trains else tables))
    replaced = {*blueprint.replaced, *tables, *architecture.ties} - set(release.partition.tensors)
    return freezing(blueprint.replace(replaced=tuple(replaced)), release, frozen, blueprint.square)


def _reading_tokens(part: Part, release: Release, tables: Start) -> Part:
    """The lowest part, which may start from the tables that were read, or the real ones if known."""
    first, *rest = part.problem.students
    problem = part.problem._replace(students=(first.replace(first=EMBEDDINGS), *rest))
    known = not release.partition.secured.embeddings or (release.architecture.ties and len(tables) == 1)
    starts = {**(part.starts if known else {}), "read table": layered(tables, part.starts["neighbour"])}
    return part._replace(problem=problem, starts=starts)
