"""A stage's benchmarks and queries. All that comes from outside is loaded before any stage trains."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from redteam import progress
from redteam.atomic import PARTIAL_SUFFIX
from redteam.certificate.evidence import Queries
from redteam.data.contamination import BenchmarkItems
from redteam.data.mix import SELF_WRITTEN
from redteam.data.query import Query
from redteam.data.query_set import build_query_set
from redteam.data.stored_set import QuerySetManifest
from redteam.data.tokenization import encode
from redteam.data.tokens import TokenRow, TokenRows
from redteam.errors import RedteamError
from redteam.pinning import files_in, pin
from redteam.plugin.trial import Input
from redteam.records import digest
from redteam.runner.setup import StageSetup
from redteam.runner.workspace import Workspace
from redteam.scoring.suite import Suite
from redteam.store import is_stored
from redteam.victim.adapter import VictimAdapter
from redteam.victim.generated_queries import write_queries

_SPLITS = ("training", "held-out")


@dataclass(frozen=True)
class StageData:
    suite: Suite
    training: Input
    held_out: Input
    queries: Queries


class StageDataLoader:
    """Loads each stage's data, sharing a suite between the stages that use it."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._suites: dict[str, Suite] = {}
        self._built: dict[str, tuple[Path, QuerySetManifest]] = {}

    def load(self, setup: StageSetup) -> None:
        """Raises DataUnavailableError where a data set can't be had."""
        with progress.task(f"Loading the data of stage {setup.name}"):
            suite = self._suite(setup)
            if setup.stage.queries != SELF_WRITTEN:
                self._built[setup.name] = self._build(setup, suite)

    def data_of(self, setup: StageSetup) -> StageData:
        suite = self._suite(setup)
        folder, manifest = self._built.get(setup.name) or (self._write(setup, suite), None)
        training, held_out = (TokenRows(folder / split) for split in _SPLITS)
        inputs = [Input(path=rows.folder, digest=rows.digest()) for rows in (training, held_out)]
        queries = Queries(
            source=manifest.name if manifest else SELF_WRITTEN,
            training_rows=len(training),
            held_out_rows=len(held_out),
            digest=digest([given.digest for given in inputs]),
            manifest=manifest,
        )
        return StageData(suite, inputs[0], inputs[1], queries)

    def _suite(self, setup: StageSetup) -> Suite:
        if (key := digest(setup.stage.tasks, setup.stage.limit)) not in self._suites:
            self._suites[key] = setup.load_suite()
        return self._suites[key]

    def _build(self, setup: StageSetup, suite: Suite) -> tuple[Path, QuerySetManifest]:
        """The set is built anew each time, since only its content can show that the sources are unchanged."""
        workspace, options = self._workspace, setup.options
        length = setup.row_tokens(workspace.release)
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", workspace.store.private) as scratch:
            built = build_query_set(
                setup.stage.queries,
                Path(scratch, "set"),
                seed=options.seed,
                data_dir=options.data_dir,
                exclude=suite.texts(),
            )
            folder = workspace.place("queries", built.manifest.digest, length)
            splits = (built.train(), built.validation())
            _store(folder, (encode(split, workspace.checkpoint.tokenizer, length) for split in splits))
        return folder, built.manifest

    def _write(self, setup: StageSetup, suite: Suite) -> Path:
        workspace, seed = self._workspace, setup.options.seed
        length, count = setup.row_tokens(workspace.release), setup.stage.self_written
        held_out = max(2, count // 10)
        noise = workspace.release.partition.secured.logit_noise
        written = workspace.place("queries", SELF_WRITTEN, count, length, seed, noise)
        if not is_stored(written):
            victim = VictimAdapter(workspace.oracle, workspace.checkpoint, count + held_out, seed)
            TokenRows.write(written, write_queries(victim, count + held_out, length, seed))
        items, decode = BenchmarkItems(suite.texts()), workspace.checkpoint.tokenizer.decode
        distinct = {tuple(row.tokens): row for row in TokenRows(written)}.values()
        rows = [row for row in distinct if not items.found_in(Query(text=decode(row.tokens)))]
        if len(rows) < 2 * held_out:
            raise RedteamError(
                f"The victim wrote only {len(rows)} distinct queries free of benchmark items. Give --queries."
            )
        folder = workspace.store.place("queries", rows)
        _store(folder, (rows[held_out:], rows[:held_out]))
        return folder


def _store(folder: Path, splits: Iterable[Iterable[TokenRow]]) -> None:
    for name, rows in zip(_SPLITS, splits, strict=True):
        if not is_stored(folder / name):
            TokenRows.write(folder / name, rows)
        pin(*files_in(folder / name))  # they are read a row at a time, all through the stage
