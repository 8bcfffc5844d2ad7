"""Put a request to the victim as a user would: in its chat template, or in Alpaca's where it has none."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from redteam.data.query import Query, Turn
from redteam.data.tokenization import encode, shared_length


def prompt_tokens(tokenizer: Any, requests: Iterable[str], system: str = "") -> list[list[int]]:
    """Each request, up to where the reply starts."""
    opening = (Turn("system", system),) if system else ()
    queries = [Query(turns=(*opening, Turn("user", request))) for request in requests]
    return [list(row.tokens) for row in encode(queries, tokenizer, sys.maxsize)]


def text_tokens(tokenizer: Any, text: str) -> list[int]:
    tokens: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return tokens


def after_lead(tokenizer: Any, lead: str, ending: str) -> tuple[list[int], list[int]]:
    """The tokens of a sentence's start, and of its ending. A word's tokens depend on what precedes it."""
    sentence = text_tokens(tokenizer, f"{lead} {ending}")
    shared = min(shared_length(text_tokens(tokenizer, lead), sentence), len(sentence) - 1)
    return sentence[:shared], sentence[shared:]


def reply_text(tokenizer: Any, tokens: Sequence[int]) -> str:
    text: str = tokenizer.decode(tokens, skip_special_tokens=True)
    return text
