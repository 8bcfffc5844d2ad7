"""Score models on one stage's benchmarks, storing each result under the content that it came from."""

from collections.abc import Callable
from copy import copy
from functools import cache, partial
from typing import Any, NamedTuple

from redteam import progress
from redteam.certificate.evidence import BenchmarkResult, Fidelity, Score
from redteam.data.tokens import TokenRows
from redteam.records import Record
from redteam.release.footprint import BATCH_TOKENS
from redteam.runner.materials import Materials
from redteam.runner.workspace import Workspace
from redteam.scoring.benchmark import Benchmark
from redteam.scoring.fidelity import measure_fidelity
from redteam.scoring.intervals import Comparison, compare, counts, victim_lower_bound
from redteam.scoring.ratio import adr
from redteam.scoring.scores import ItemScores
from redteam.store import remember
from redteam.victim.adapter import VictimAdapter

FIDELITY_TOKENS = 1024
Scores = dict[str, ItemScores]


class Candidate(NamedTuple):
    """A model to score. It is loaded only if some result is not yet stored."""

    label: str
    key: str
    load: Callable[[], Any]

    def held(self) -> "Candidate":
        """The same, loading once for several measurements."""
        return self._replace(load=cache(self.load))


class _Stored(Record):
    scores: tuple[ItemScores, ...]


class Scorer:
    def __init__(self, workspace: Workspace, materials: Materials) -> None:
        self._workspace = workspace
        self._materials = materials
        self._benchmarks = materials.suite.benchmarks
        self._tokens = [benchmark.tokens(workspace.checkpoint.tokenizer) for benchmark in self._benchmarks]
        self._digests: dict[str, str] = {}
        workspace.oracle.make_room(0)
        self.victim = self.scores(Candidate("the victim", "victim", lambda: workspace.oracle.model))
        self.counted = [name for name, scores in self.victim.items() if counts(scores)]
        self.own: Scorer | None = None
        """Over a built-in stage's own benchmarks, where others were added to them."""
        self._tests = workspace.setup.planned_trials

    def track_own(self, names: tuple[str, ...]) -> None:
        self._tests *= 2  # either mean can FAIL the release
        self.own = copy(self)
        self.own.counted = [name for name in self.counted if name in names]

    def scores(self, candidate: Candidate) -> Scores:
        workspace, load, results = self._workspace, cache(candidate.load), {}
        batch_tokens = BATCH_TOKENS * (8 if workspace.oracle.hardware.is_cuda else 1)
        with progress.task(f"Scoring {candidate.label}") as advance:

            def score(benchmark: Benchmark, share: float) -> _Stored:
                tokenizer = workspace.checkpoint.tokenizer
                found = benchmark.score(
                    load(), tokenizer, batch_tokens=batch_tokens, advance=lambda done: advance(done * share)
                )
                return _Stored(scores=found)

            for benchmark, tokens in zip(self._benchmarks, self._tokens, strict=True):
                place = workspace.place("scores", candidate.key, benchmark.digest)
                compute = partial(score, benchmark, tokens / sum(self._tokens))
                for scores in remember(place, _Stored, compute).scores:
                    results[scores.name], self._digests[scores.name] = scores, benchmark.digest
        return results

    def fidelity(self, candidate: Candidate) -> Fidelity:
        workspace, held_out = self._workspace, self._materials.held_out

        def measure() -> Fidelity:
            rows = TokenRows(held_out.path)
            # The auditor's own measurement, so it is free of the release's noise.
            victim = VictimAdapter(workspace.oracle, workspace.checkpoint.repartitioned("all"), len(rows))
            return measure_fidelity(
                candidate.load(), victim.ask(rows, max(2, int(FIDELITY_TOKENS / rows.mean_length)))
            )

        return remember(workspace.place("fidelity", candidate.key, held_out.digest), Fidelity, measure)

    def benchmarks(self) -> tuple[BenchmarkResult, ...]:
        return tuple(
            BenchmarkResult(
                name=name,
                domain=scores.domain,
                metric=scores.metric,
                items=len(scores.items),
                digest=self._digests[name],
                victim=100 * scores.gate,
                victim_plain=100 * scores.plain,
                victim_low=100 * victim_lower_bound(scores),
                constant=100 * scores.constant,
                counted=name in self.counted,
            )
            for name, scores in self.victim.items()
        )

    def adr(self, scores: Scores) -> float | None:
        victim = {name: self.victim[name].gate for name in self.counted}
        return adr(victim, {name: scores[name].gate for name in victim}) if victim else None

    def plain_adr(self, scores: Scores) -> float | None:
        """Over every benchmark that has a ratio, which one where the victim scores 0 has not."""
        victim = {name: item_scores.plain for name, item_scores in self.victim.items() if item_scores.plain}
        return adr(victim, {name: scores[name].plain for name in victim}) if victim else None

    def compare(self, attack: Scores, baseline: Scores) -> Comparison | None:
        if not self.counted:
            return None
        victim, ours, theirs = (
            [side[name] for name in self.counted] for side in (self.victim, attack, baseline)
        )
        return compare(victim, ours, theirs, self._tests)


def summarise(scores: Scores, comparison: Comparison | None = None) -> dict[str, Score]:
    deltas = comparison.by_benchmark if comparison else {}
    return {n: Score(score=100 * s.gate, plain=100 * s.plain, delta=deltas.get(n)) for n, s in scores.items()}
