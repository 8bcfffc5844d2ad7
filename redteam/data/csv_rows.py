"""CSV and TSV as spreadsheets save them: any common delimiter, and perhaps a title above the header."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from redteam.data.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    Row,
    bad_line,
    checked_lines,
    column_name,
    open_text,
)
from redteam.errors import RedteamError

HEADER_SEARCH_LINES = 30


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    padded: bool  # "a, b": the space after each delimiter is layout, and may come before a quote


def read_table(path: Path, columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header = _find_header(path, columns)
    if header is None:
        return
    # Some programs quote TSV cells and others never do; a cell such as `"Hi," she said` shows which.
    quoted = header.delimiter != "\t" or _quotes_balance(path, header)
    width = max(number for number, name in enumerate(header.names, 1) if name)
    for line, cells in _records(path, header, quoted=quoted):
        if not any(cell.strip() for cell in cells) or _is_header(cells, header):
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise bad_line(
                path,
                line,
                f"the row has {len(cells)} cell(s), but the header on line {header.line} has {width}. "
                f"Give every row each column, and quote cells that hold {header.delimiter!r} or a line break",
            )
        if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
            raise bad_line(path, line, f"{TOO_LONG}. Split it")
        yield Row(line, {name: cell for name, cell in zip(header.names, cells, strict=False) if name})


def _find_header(path: Path, columns: Collection[str]) -> _Header | None:
    """The first of the top lines that names the most known columns; None for an empty file."""
    with open_text(path) as file:
        lines = list(islice(checked_lines(file, path), HEADER_SEARCH_LINES))
    if len(lines) < HEADER_SEARCH_LINES and not "".join(lines).strip():
        return None
    best, most = None, 0
    for number, line in enumerate(lines, 1):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [column_name(cell) if len(cell) < 200 else "" for cell in cells]
            if (known := len({name for name in names if name in columns})) > most:
                best, most = _Header(number, delimiter, names, f"{delimiter} " in line), known
        # Below a header of several columns come data, whatever words they hold.
        if most > 1:
            break
    if best is None:
        raise RedteamError(
            f"{path}: none of the first {HEADER_SEARCH_LINES} lines is a header. "
            f"Add one that names the columns, from: {', '.join(sorted(columns))}."
        )
    if len(best.names) == 1:
        # One column shows no delimiter, and a spreadsheet that uses ';' leaves its commas unquoted.
        return best._replace(delimiter="\t" if path.suffix.lower() == ".tsv" else "\x1f")
    seen = set()
    for name in filter(None, best.names):
        if name in seen:
            raise bad_line(path, best.line, f"the column '{name}' is given twice. Keep one")
        seen.add(name)
    return best


def _is_header(cells: list[str], header: _Header) -> bool:
    """Joining two exports repeats the header."""
    return len(cells) == len(header.names) and all(
        len(cell) < 200 and column_name(cell) == name for cell, name in zip(cells, header.names, strict=True)
    )


def _quotes_balance(path: Path, header: _Header) -> bool:
    try:
        for _ in _records(path, header, quoted=True):
            pass
    except RedteamError:
        return False
    return True


def _records(path: Path, header: _Header, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    with open_text(path) as file:
        reader = csv.reader(
            islice(checked_lines(file, path), header.line, None),
            delimiter=header.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=header.padded,
            strict=True,
        )
        line = header.line + 1
        try:
            for cells in reader:
                yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            cause = f'{error}. Close each quoted cell, and write a quote inside one as ""'
            raise bad_line(path, line, cause) from error
