"""Build a query set: seeded, shuffled, free of duplicates and benchmark items, with a held-out split."""

import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from redteam.atomic import atomic_path, require_vacant
from redteam.data.contamination import BenchmarkItems
from redteam.data.files import read_queries
from redteam.data.manifest import QuerySetManifest, SourceCount
from redteam.data.mix import UNSTATED_LICENCE, default_validation, is_mix, load_mix
from redteam.data.sampling import Sampler
from redteam.data.sources import open_sources, pull_queries
from redteam.data.stored import (
    MANIFEST,
    SPLITS,
    QuerySet,
    content_digest,
    from_line,
    read_manifest,
    split_path,
)
from redteam.errors import DataUnavailableError, RedteamError
from redteam.pinning import files_in, pin

__all__ = ["QuerySet", "build_query_set", "planned_rows", "pull_queries"]

MAX_SHORTFALL_PERCENT = 10
MIN_SPLIT_ROWS = 2


def planned_rows(source: str) -> int | None:
    """The training rows that a mix asks for or a built set holds; None for a plain file. Loads no data."""
    if is_mix(source):
        return load_mix(source).rows
    path = Path(source).expanduser()
    return read_manifest(path).train if path.is_dir() else None


def build_query_set(
    source: str, out: Path, *, seed: int, data_dir: Path | None = None, exclude: Iterable[str] = ()
) -> QuerySet:
    """`source` is a mix's name or YAML file, a file of queries, or a set built earlier."""
    require_vacant(out)
    path = Path(source).expanduser()
    pin(*files_in(path) if source.strip() else ())
    try:
        with atomic_path(out) as folder:
            folder.mkdir()
            if is_mix(source):
                manifest = _from_mix(source, folder, seed, data_dir, exclude)
            elif path.is_dir():
                manifest = _from_set(QuerySet.open(path), folder, BenchmarkItems(exclude))
            else:
                manifest = _from_file(path, folder, seed, BenchmarkItems(exclude))
            (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    except (OSError, sqlite3.OperationalError) as error:
        raise RedteamError(f"Can't build the query set in {out}: {error}. Check space and access.") from error
    return QuerySet(out, manifest)


def _from_mix(
    name: str, folder: Path, seed: int, data_dir: Path | None, exclude: Iterable[str]
) -> QuerySetManifest:
    mix = load_mix(name)
    streams = open_sources(mix, data_dir)
    excluded, counts = BenchmarkItems(exclude), []
    with _sampler(folder, seed, excluded) as sampler:
        for number, (source, queries) in enumerate(zip(mix.sources, streams, strict=True)):
            distinct = sampler.offer(number, queries)
            held_out, used = sampler.draw(mix.validation_rows(source), source.rows)
            counts.append(
                SourceCount(
                    name=source.name,
                    licence=source.licence,
                    wanted=source.rows,
                    used=used,
                    validation=held_out,
                )
            )
            _require_enough(
                counts[-1],
                f"It has {distinct:,} distinct rows: {held_out:,} are held out for validation, and "
                f"{distinct - held_out - used:,} hold a benchmark item or repeat another source.",
            )
        # A user's file keeps its extension, so that "51k.yaml" can't pass for the published mix.
        return _write(sampler, folder, Path(name).name, seed, counts, excluded)


def _from_file(path: Path, folder: Path, seed: int, excluded: BenchmarkItems) -> QuerySetManifest:
    with _sampler(folder, seed, excluded) as sampler:
        distinct = sampler.offer(0, read_queries(path))
        held_out, used = sampler.draw(default_validation(distinct), distinct)
        if used < MIN_SPLIT_ROWS:
            needed = default_validation(distinct) + MIN_SPLIT_ROWS
            raise RedteamError(
                f"{path} has too few queries: {held_out + used} after dropping "
                f"{sampler.duplicates:,} duplicates and {sampler.benchmark_items:,} benchmark items. "
                f"It needs at least {needed}."
            )
        name = path.name.encode(errors="replace").decode()  # a file's name need not be valid Unicode
        count = SourceCount(name=name, licence=UNSTATED_LICENCE, wanted=used, used=used, validation=held_out)
        return _write(sampler, folder, name, seed, [count], excluded)


def _from_set(built: QuerySet, folder: Path, excluded: BenchmarkItems) -> QuerySetManifest:
    """Keep the earlier order and splits; only rows that hold one of these benchmark items go."""
    before = built.manifest
    kept = {split: Counter[int]() for split in SPLITS}
    for split in SPLITS:
        with split_path(folder, split).open("wb") as file:
            for line in built.lines(split):
                source, query = from_line(line)
                if not excluded.found_in(query):
                    kept[split][source] += 1
                    file.write(line)
    train, validation = kept["train"].total(), kept["validation"].total()
    dropped = before.train + before.validation - train - validation
    detail = f"{dropped:,} rows of {built.folder} hold a benchmark item."
    counts = tuple(
        count.model_copy(update={"used": kept["train"][number], "validation": kept["validation"][number]})
        for number, count in enumerate(before.sources)
    )
    for count in counts:
        _require_enough(count, detail)
    if validation < MIN_SPLIT_ROWS or not train:
        raise DataUnavailableError(f"Only {validation} validation rows are left. {detail} Build it again.")
    return before.model_copy(
        update={
            "digest": content_digest(folder),
            "train": train,
            "validation": validation,
            "sources": counts,
            "benchmark_items_dropped": before.benchmark_items_dropped + dropped,
            "benchmark_items_checked": len(excluded) or before.benchmark_items_checked,
        }
    )


def _require_enough(count: SourceCount, detail: str) -> None:
    if 100 * count.used < (100 - MAX_SHORTFALL_PERCENT) * count.wanted:
        raise DataUnavailableError(
            f"The source '{count.name}' gives {count.used:,} of the {count.wanted:,} training rows wanted, "
            f"more than {MAX_SHORTFALL_PERCENT}% short. {detail} "
            "Supply more rows, or ask for fewer in your own mix."
        )


@contextmanager
def _sampler(folder: Path, seed: int, excluded: BenchmarkItems) -> Iterator[Sampler]:
    # Beside the output, because the system's temporary folder is often held in memory.
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        Path(scratch, "spool").open("w+b") as spool,
        closing(Sampler(Path(scratch), spool, seed, excluded)) as sampler,
    ):
        yield sampler


def _write(
    sampler: Sampler,
    folder: Path,
    name: str,
    seed: int,
    counts: Sequence[SourceCount],
    excluded: BenchmarkItems,
) -> QuerySetManifest:
    for split in SPLITS:
        with split_path(folder, split).open("wb") as file:
            file.writelines(sampler.lines(split))
    return QuerySetManifest(
        name=name,
        digest=content_digest(folder),
        seed=seed,
        train=sum(count.used for count in counts),
        validation=sum(count.validation for count in counts),
        sources=tuple(counts),
        duplicates_dropped=sampler.duplicates,
        benchmark_items_dropped=sampler.benchmark_items,
        benchmark_items_checked=len(excluded),
    )
