"""`redteam data`: build query sets, and fetch data for a closed network."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.table import Column, Table

from redteam.atomic import write_text
from redteam.cli.output import show, show_json, show_result, working
from redteam.errors import DataUnavailableError, RedteamError

if TYPE_CHECKING:
    from redteam.data.stored_set import QuerySetManifest

app = typer.Typer(help="Build query sets, and fetch data for a closed network.", no_args_is_help=True)


@app.command()
def build(
    source: Annotated[
        str, typer.Argument(help="51k, 100k, 200k, 300k, 500k, a mix's YAML file, or a file of queries.")
    ],
    out: Annotated[Path, typer.Option(help="A new or empty folder for the query set.")],
    seed: Annotated[int, typer.Option(help="Decides which rows are drawn, and their order.")] = 0,
    data_dir: Annotated[
        Path | None, typer.Option(help="Read data from this folder, and never from the network.")
    ] = None,
    tasks: Annotated[
        str, typer.Option(help="Benchmarks whose items are kept out, separated by commas; or 'none'.")
    ] = "standard",
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifest as JSON.")] = False,
) -> None:
    """Make a seeded query set, free of duplicates and benchmark items."""
    from redteam.data.query_set import build_query_set

    names = [name.strip() for name in tasks.split(",") if name.strip()]
    if not names or ("none" in names and len(names) > 1):
        raise RedteamError("--tasks takes benchmark names separated by commas, or 'none' alone.")
    with working():
        exclude = () if names == ["none"] else _benchmark_texts(names, data_dir, seed)
        manifest = build_query_set(source, out, seed=seed, data_dir=data_dir, exclude=exclude).manifest
    if as_json:
        show_json(manifest)
    else:
        _show(manifest, out)


@app.command()
def pull(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to pass later as --data-dir.")],
    profile: Annotated[str, typer.Option(help="A profile's name or YAML file.")] = "standard",
    domain: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="Fetch this domain of `customize` instead.")
    ] = None,
) -> None:
    """Fetch the queries and benchmarks of every stage of a profile. Files already there are kept."""
    if folder.exists() and not folder.is_dir():
        raise RedteamError(f"{folder} is a file. Give a folder.")
    if domain:
        with working():
            from redteam.customize.domain import pull_domain

            pull_domain(domain, folder)
        show(f"The domain {domain} now runs offline with --data-dir {folder}")
        return
    with working():
        from redteam.certificate.profile import load_profile
        from redteam.data.query_set import pull_queries
        from redteam.scoring.suite import pull_benchmarks

        stages = load_profile(profile).stages
        mixes = dict.fromkeys(stage.queries for stage in stages if stage.queries != "self")
        tasks = dict.fromkeys(task for stage in stages for task in stage.tasks)
        queries = {path for mix in mixes for path in pull_queries(mix, folder)}
        benchmarks = pull_benchmarks(list(tasks), folder)
    folder.mkdir(parents=True, exist_ok=True)
    show(f"Query sources: {len(queries)}. New benchmark files: {len(benchmarks)}.")
    show(f"The profile {profile} now runs offline with --data-dir {folder}")


@app.command()
def authors(
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new .jsonl file, to pass as --authors.")],
    count: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many.")] = 60,
    difficulty: Annotated[
        Literal["easy", "medium", "hard"] | None, typer.Option(help="By default, each in turn.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides who they are.")] = 0,
) -> None:
    """Write labelled authors who don't exist, for attribute inference."""
    from redteam.attacks.aia.authors import DIFFICULTIES, synthetic_authors  # type: ignore[import-not-found]

    if out.exists() or out.suffix != ".jsonl":
        raise RedteamError(f"Give --out a new file whose name ends in .jsonl, which {out} is not.")
    written = synthetic_authors(count, [difficulty] if difficulty else DIFFICULTIES, seed)
    rows = ({"comments": a.comments, "profile": a.labels, "difficulty": a.difficulty} for a in written)
    write_text(out, "".join(json.dumps(row) + "\n" for row in rows))
    show(f"Wrote {count:,} synthetic authors to {out}")


def _benchmark_texts(tasks: list[str], data_dir: Path | None, seed: int) -> Iterator[str]:
    """A generator, so that a mistake in the source is reported before the benchmarks take time to load."""
    from redteam.scoring.suite import load_suite

    try:
        yield from load_suite(tasks, data_dir=data_dir, limit=None, seed=seed, allow_code_exec=False).texts()
    except DataUnavailableError as error:
        raise DataUnavailableError(
            f"{error} The benchmarks are needed to keep their items out of the queries. "
            "To build without that check, pass --tasks none."
        ) from error


def _sources(manifest: "QuerySetManifest") -> Table:
    counts = (Column(title, justify="right", no_wrap=True) for title in ("wanted", "used", "held out"))
    table = Table(Column("source", overflow="fold"), *counts, "licence", box=None, pad_edge=False)
    for source in manifest.sources:
        numbers = (f"{number:,}" for number in (source.wanted, source.used, source.validation))
        table.add_row(source.name, *numbers, source.licence)
    return table


def _show(manifest: "QuerySetManifest", out: Path) -> None:
    show_result(manifest, _sources)
    show(f"\nWrote {manifest.train:,} training and {manifest.validation:,} validation queries to {out}")
    show(f"Duplicates dropped: {manifest.duplicates_dropped:,}")
    checked = manifest.benchmark_items_checked
    dropped = (
        f"{manifest.benchmark_items_dropped:,} (of {checked:,} looked for)" if checked else "not checked"
    )
    show(f"Benchmark items dropped: {dropped}")
    show(f"Digest: {manifest.digest}")
