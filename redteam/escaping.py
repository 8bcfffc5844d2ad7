"""Names, details and notes come from users' files. No output may pass on characters that act."""

import re
import unicodedata
from typing import TypeVar, cast

from pydantic import BaseModel

Value = TypeVar("Value")

# Emoji and Persian words need their joiners. Beside ASCII, a joiner only makes two names look alike.
_JOINER_OR_OTHER = re.compile(r"(?<=[^\0-\x7f])([\u200c\u200d])(?=[^\0-\x7f])|[^ -~]")
_EMOJI = range(0x1F000, 0x1FB00)  # Python calls those that are newer than itself unprintable


def printable(text: str) -> str:
    """On one line, and with whatever could drive a terminal, reorder or hide text, or break XML spelt out."""
    return _JOINER_OR_OTHER.sub(_shown, text)


def _shown(match: re.Match[str]) -> str:
    found = match[0]
    is_plain = match[1] or found.isprintable() or unicodedata.category(found) == "Zs" or ord(found) in _EMOJI
    return found if is_plain else found.encode("unicode_escape").decode()


def inert(value: Value) -> Value:
    """`value`, which may be a record, with each text in it printable."""
    return cast(Value, _clean(value))


def _clean(value: object) -> object:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: _clean(field) for name, field in value})
    if isinstance(value, dict):
        return {_clean(key): _clean(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map(_clean, value))
    return value
