"""Read JSON that someone else may have written. What two parsers could read differently is refused."""

import json
import math
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from redteam.errors import RedteamError, first_line, invalid
from redteam.escaping import printable
from redteam.records import Record

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 200_000
_MAX_LISTED = 20

Document = dict[str, Any]
R = TypeVar("R", bound=Record)


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise RedteamError(f"{path} can't be read: {error.strerror}.") from None
    if len(content) > limit:
        raise RedteamError(f"{path} is larger than {limit:,} bytes. Is it the right file?")
    return content


def read_document(path: Path) -> Document:
    return parse_document(read_bytes(path, MAX_BYTES), path)


def parse_document(content: bytes, source: object) -> Document:
    try:
        document = json.loads(content, object_pairs_hook=_without_duplicates)
        _check_values(document)
    except RecursionError:
        raise RedteamError(f"{source} is nested more than {MAX_DEPTH} levels deep.") from None
    except ValueError as error:
        raise RedteamError(printable(f"{source} is not usable JSON: {first_line(error)}.")) from None
    if not isinstance(document, dict):
        raise RedteamError(f"{source} holds no JSON object. Is it the right file?")
    return document


def validated(record: type[R], document: Document, source: object) -> R:
    """Like `Record.checked`, but a file that is wrong throughout still gets a short message, quickly."""
    try:
        return record.model_validate(document)
    except ValidationError as error:
        if error.error_count() <= _MAX_LISTED:
            raise RedteamError(printable(str(invalid(source, error)))) from None
        first = error.errors(include_url=False, include_input=False)[0]
        where = ".".join(map(str, first["loc"]))
        message = f"{source}: {where}: {first['msg']}; and {error.error_count() - 1:,} more problems."
        raise RedteamError(printable(message)) from None


def _without_duplicates(pairs: list[tuple[str, object]]) -> Document:
    document: Document = {}
    for key, value in pairs:
        if key in document:
            raise ValueError(f"the key {key!r} appears twice")
        document[key] = value
    return document


def _check_values(document: object) -> None:
    pending, seen = [(document, "", 1)], 0
    while pending:
        value, key, depth = pending.pop()
        if isinstance(value, dict | list):
            seen += len(value)
            if depth > MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
            if seen > MAX_VALUES:
                raise ValueError(f"it has more than {MAX_VALUES:,} values")
            items = value.items() if isinstance(value, dict) else ((key, item) for item in value)
            pending += [(item, name, depth + 1) for name, item in items]
        elif isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{key!r} is {value}, which is not a finite number")
        elif isinstance(value, str):
            value.encode()  # refuses half of a surrogate pair, which could never be written out again
        key.encode()
