"""Stream a user's file as raw rows or as queries. Every complaint names the file, the line and the cause."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from redteam.data.csv_rows import read_table
from redteam.data.json_rows import read_json
from redteam.data.query import COLUMNS, Query, to_query
from redteam.data.rows import Row, checked_lines, first_bytes, is_blank, named_fields, open_text
from redteam.errors import RedteamError


def read_rows(path: Path, columns: Collection[str] = COLUMNS) -> Iterator[Row]:
    """The rows that are not blank, with keys in snake case. A line of text becomes {"text": line}.

    `columns` are the names by which a table's header is told from a title above it.
    """
    suffix = path.suffix.lower()
    if first_bytes(path, 4) == b"PAR1" or suffix == ".parquet":
        rows = _read_parquet(path)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        rows = read_json(path)
    elif suffix in (".csv", ".tsv"):
        rows = read_table(path, columns)
    elif suffix in (".txt", ".text", ""):
        rows = _read_text(path, columns)
    else:
        raise RedteamError(
            f"{path}: '{suffix}' files can't be read. Save it as .jsonl, .json, .csv, .tsv, .parquet or .txt."
        )
    empty = True
    for row in rows:
        if not all(map(is_blank, row.fields.values())):
            empty = False
            yield row
    if empty:
        raise RedteamError(f"{path} has no rows. Check that it was saved in full.")


def read_queries(path: Path) -> Iterator[Query]:
    return to_queries(read_rows(path), str(path))


def to_queries(rows: Iterable[Row], origin: str) -> Iterator[Query]:
    for row in rows:
        try:
            query = to_query(row.fields)
        except ValueError as error:
            raise RedteamError(f"{origin}, {row.unit} {row.line}: {error}.") from error
        if query is not None:
            yield query


def _read_text(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """One row a line, unless the name hides JSON or a spreadsheet's tab-separated "Unicode Text"."""
    with open_text(path) as file:
        start = file.read(4096).lstrip()
    cells = start.partition("\n")[0].casefold().split("\t")
    if "".join(start.split()).startswith(('{"', '[{"')):
        yield from read_json(path)
    elif len(cells) > 1 and any(cell.strip('" ') in columns for cell in cells):
        yield from read_table(path, columns)
    else:
        with open_text(path) as file:
            for number, line in enumerate(checked_lines(file, path), 1):
                yield Row(number, {"text": line.removesuffix("\n")})


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            named_fields((name, None) for name in file.schema_arrow.names)
            for batch in file.iter_batches(batch_size=256, use_threads=False):
                for fields in batch.to_pylist():
                    number += 1
                    yield Row(number, named_fields(fields.items()), "row")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise RedteamError(f"{path} can't be read as Parquet, at row {number + 1}: {error}") from error
