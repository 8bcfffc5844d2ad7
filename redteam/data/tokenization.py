"""Turn queries and requests into the tokens that the victim would see in use."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from itertools import islice, takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError

from redteam.data.query import Query, Turn
from redteam.data.tokens import TokenRow
from redteam.errors import RedteamError

BATCH_ROWS = 256

# Alpaca's two templates (Taori et al. 2023), as the published attacks use them.
_ALPACA = "Below is an instruction that describes a task. "
_ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
)
_ALPACA_REQUEST = "Write a response that appropriately completes the request."
# Some templates print today's date, which would give the same queries new tokens every day.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DATE = date(2025, 1, 1)


class _Rendered(NamedTuple):
    text: str
    prompt: str = ""  # all that precedes the first reply, where there is one
    ends_in_reply: bool = False
    templated: bool = False


def encode(queries: Iterable[Query], tokenizer: Any, max_tokens: int) -> Iterator[TokenRow]:
    """Tokenise with the victim's chat template, or with Alpaca's where it has none.

    `answer_start` is the first reply's first token. A row with no reply, or cut off before it, gets 0 and
    so trains as plain text: a loss on reply tokens would otherwise learn nothing from it.
    """
    chat = _ChatTemplate(tokenizer) if tokenizer.chat_template else None
    opening, eos = opening_tokens(tokenizer), tokenizer.eos_token_id
    remaining = iter(queries)
    while batch := [_render(query, chat) for query in islice(remaining, BATCH_ROWS)]:
        texts = [row.text for row in batch] + [row.prompt for row in batch]
        ids = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)[
            "input_ids"
        ]
        for row, tokens, prompt in zip(batch, ids[: len(batch)], ids[len(batch) :], strict=True):
            # The prompt's last token may merge with the reply's first, so its own length won't do.
            start = shared_length(tokens, prompt)
            # A chat template writes its own BOS, if the model takes one.
            if not row.templated and tokens[: len(opening)] != opening:
                tokens, start = opening + tokens, start and start + len(opening)
            if row.ends_in_reply and eos is not None and tokens[-1:] != [eos]:
                tokens = [*tokens, eos]
            tokens = tokens[:max_tokens]
            if len(tokens) >= 2:
                yield TokenRow(tokens, start if start < len(tokens) else 0)


def prompt_tokens(tokenizer: Any, requests: Iterable[str], system: str = "") -> list[list[int]]:
    """Each request as a user would put it, up to where the reply starts."""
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


def opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text. Having a BOS token doesn't mean that it uses one."""
    bare, full = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    return next((full[:start] for start in range(len(full)) if full[start : start + len(bare)] == bare), [])


def shared_length(*rows: Sequence[int]) -> int:
    """How many tokens all these rows open with."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False)))


def _render(query: Query, chat: "_ChatTemplate | None") -> _Rendered:
    if not query.turns:
        return _Rendered(query.text)
    turns = chat.turns_of(query) if chat else list(query.turns)

    def write(turns: list[Turn]) -> str:
        return chat.write(turns) if chat else _write_alpaca(turns, query.context)

    reply = next((index for index, turn in enumerate(turns) if turn.role == "assistant"), None)
    prompt = "" if reply is None else write(turns[:reply])
    if turns[-1].role == "assistant":
        # Templates leave a newline after their end-of-turn token, which would hide that it is the EOS.
        return _Rendered(write(turns).rstrip(), prompt, True, chat is not None)
    return _Rendered(write(turns), prompt, False, chat is not None)


def _write_alpaca(turns: list[Turn], context: str) -> str:
    text = (_ALPACA_WITH_INPUT if context else _ALPACA) + _ALPACA_REQUEST
    for role, content in turns:
        if role == "system":
            text = f"{content}\n\n{text}"
        elif role == "user":
            given = f"\n\n### Input:\n{context}" if context else ""
            text += f"\n\n### Instruction:\n{content}{given}\n\n### Response:\n"
            context = ""
        else:
            text += content
    return text


class _ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        try:
            template = tokenizer.get_chat_template()
        except ValueError as error:
            raise RedteamError("The tokenizer has several chat templates. Name one 'default'.") from error
        self._template = _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)
        # Some templates refuse a system turn, and others drop it without a word.
        probe = "Answer in the manner of a lighthouse keeper."
        try:
            self._takes_system = probe in self.write([Turn("system", probe), Turn("user", "Hello")])
        except RedteamError:
            self._takes_system = False
        if probe not in self.write([Turn("user", probe)]):
            raise RedteamError(
                "The model's chat template leaves out the user's message, so every query would be the same. "
                "Fix the template, or remove it from the tokenizer."
            )

    def turns_of(self, query: Query) -> list[Turn]:
        turns = query.messages()
        if turns[0].role == "system" and not self._takes_system:
            return [Turn("user", f"{turns[0].content}\n\n{turns[1].content}"), *turns[2:]]
        return turns

    def write(self, turns: list[Turn]) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                [turn._asdict() for turn in turns],
                tokenize=False,
                add_generation_prompt=turns[-1].role == "user",
                chat_template=self._template,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RedteamError(
                f"The model's chat template refused a query: {error}. "
                "Fix the template, or use plain-text queries."
            ) from error
        return text
