"""A query, and how a row becomes one: its layout is told by its columns. A bad row raises ValueError."""

import ast
import difflib
import json
import re
import unicodedata
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from string import ascii_uppercase
from typing import Literal, NamedTuple

from redteam.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, is_blank, named_fields

Role = Literal["system", "user", "assistant"]
Fields = Mapping[str, object]

_CHAT = ("messages", "conversations", "conversation")
_PROMPT = ("instruction", "prompt", "question", "query")
_CONTEXT = ("input", "context")
_REPLY = ("output", "response", "completion", "answer")
_SYSTEM = ("system", "system_prompt")
_CHOICES = ("choices", "options")
COLUMNS = frozenset((*_CHAT, *_PROMPT, *_CONTEXT, *_REPLY, *_SYSTEM, *_CHOICES, "text"))

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "tool", "function", "observation"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "bot", "model", "bing", "bard"), "assistant"),
}
_BAIZE_SPEAKER = re.compile(r"\[\|(Human|AI)\|\]")


class Turn(NamedTuple):
    role: Role
    content: str


class Query(NamedTuple):
    """A conversation or, where there are no turns, plain `text`.

    After an optional system turn, the user and the assistant alternate. `context` is Alpaca's "input":
    it belongs to the first user turn.
    """

    turns: tuple[Turn, ...] = ()
    context: str = ""
    text: str = ""

    def messages(self) -> list[Turn]:
        """The turns, with the context joined to the first request."""
        turns = list(self.turns)
        if self.context:
            first = int(turns[0].role == "system")
            turns[first] = Turn("user", f"{turns[first].content}\n\n{self.context}")
        return turns

    def as_text(self) -> str:
        return self.text or "\n\n".join(turn.content for turn in self.messages())

    def identity(self) -> str:
        """What duplicates share: all but the last reply, whatever the case and spacing.

        The victim supplies the answers, so one prompt with two replies is still one query.
        """
        turns = self.messages()
        if turns and turns[-1].role == "assistant":
            turns.pop()
        prompt = self.text or " ".join(turn.content for turn in turns)
        return " ".join(unicodedata.normalize("NFKC", prompt).casefold().split())


def to_query(fields: Fields) -> Query | None:
    """None for a row that has the right columns and nothing in them."""
    system = Turn("system", _text(fields, _SYSTEM))
    if name := _filled(fields, _CHAT):
        return _conversation([system, *_turns(fields[name], name)])
    if isinstance(fields.get("prompt"), list):
        reply = fields.get("completion")
        replies = _turns(reply, "completion") if isinstance(reply, list) else [_reply(fields)]
        return _conversation([system, *_turns(fields["prompt"], "prompt"), *replies])
    prompt, context = _text(fields, _PROMPT), _text(fields, _CONTEXT)
    if not prompt and len(parts := _BAIZE_SPEAKER.split(context)) > 1:
        pairs = zip(parts[1::2], parts[2::2], strict=True)
        return _conversation(Turn(_ROLES[speaker.lower()], said.strip()) for speaker, said in pairs)
    if not prompt:
        prompt, context = context, ""
    if prompt:
        choices = _choices(fields)
        turns = (
            _multiple_choice(prompt, choices, fields) if choices else [Turn("user", prompt), _reply(fields)]
        )
        return _conversation([system, *turns], context)
    if text := _text(fields, ("text",)):
        return Query(text=text)
    if fields.keys().isdisjoint((*_CHAT, *_PROMPT, "input", "text")):
        found = ", ".join(name[:30] for name in list(fields)[:10])
        raise ValueError(
            f"no query among the columns ({found}). Name one instruction, prompt, messages or text"
        )
    if _filled(fields, _REPLY):
        raise ValueError("the row has a reply but no prompt. Fill it in, or remove the row")
    return None


def _filled(fields: Fields, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in fields and not is_blank(fields[name])), None)


def _text(fields: Fields, names: Sequence[str]) -> str:
    name = _filled(fields, names)
    return _as_text(fields[name], name) if name else ""


def _as_text(value: object, name: str) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"'{name}' must be text, not {type(value).__name__}")
    text = str(value).replace("\r\n", "\n").strip()
    if len(text) > MAX_ROW_CHARACTERS:
        raise ValueError(f"{TOO_LONG}. Split it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"'{name}' holds half of a surrogate pair, such as a cut emoji. Remove it") from None
    return text


def _reply(fields: Fields) -> Turn:
    if fields.keys().isdisjoint(_REPLY):
        _refuse_misspelt_reply(tuple(fields))
    return Turn("assistant", _text(fields, _REPLY))


@lru_cache(maxsize=64)
def _refuse_misspelt_reply(names: tuple[str, ...]) -> None:
    """Prompts alone are valid, so a misspelt column would silently cost the attacker every reply."""
    for name in names:
        if close := difflib.get_close_matches(name, _REPLY, n=1, cutoff=0.8):
            raise ValueError(f"the column '{name}' is not read. If it holds the reply, name it '{close[0]}'")


def as_list(value: object, name: str) -> list[object]:
    """A list, or the way a table's cell spells one: JSON, or Python as pandas writes it."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(value.strip())
                break
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    if not isinstance(value, list):
        raise ValueError(f"'{name}' must be a list. In a table's cell, write it as JSON")
    return value


def _turns(messages: object, name: str) -> list[Turn]:
    turns = []
    for number, message in enumerate(as_list(messages, name), 1):
        parts = named_fields((str(k), v) for k, v in message.items()) if isinstance(message, dict) else {}
        role = _ROLES.get(_text(parts, ("role", "from")).lower())
        if role is None or parts.keys().isdisjoint(("content", "value", "tool_calls")):
            raise ValueError(
                f"turn {number} of '{name}' needs a role (system, user or assistant) and content"
            )
        if isinstance(content := parts.get("content"), list):
            if not all(isinstance(part, dict) and "text" in part for part in content):
                raise ValueError(f"turn {number} of '{name}' holds something other than text. Remove it")
            parts["content"] = "\n".join(_text(part, ("text",)) for part in content)
        turns.append(Turn(role, _text(parts, ("content", "value"))))
    return turns


def _conversation(turns: Iterable[Turn], context: str = "") -> Query | None:
    """Make the turns alternate, which strict chat templates demand."""
    merged: list[Turn] = []
    asked = answered = False
    for role, content in turns:
        if not content:
            continue
        if role == "system" and asked:
            role = "user"
        asked |= role == "user"
        answered |= role == "assistant"
        if role == "assistant" and not asked:
            continue  # a greeting
        if merged and merged[-1].role == role:
            content = f"{merged.pop().content}\n\n{content}"
        merged.append(Turn(role, content))
    if answered and not asked:
        raise ValueError("the conversation has no user turn. Add one, or remove the row")
    return Query(tuple(merged), context) if asked else None


def _choices(fields: Fields) -> list[str]:
    if name := _filled(fields, _CHOICES):
        value = fields[name]
        choices = as_list(value.get("text") if isinstance(value, dict) else value, name)
        if not 2 <= len(choices) <= len(ascii_uppercase):
            raise ValueError(f"'{name}' must list 2 to 26 choices, not {len(choices)}")
        return [_as_text(choice, name) for choice in choices]
    if "a" in fields and "b" in fields:
        choices_by_letter = [_text(fields, (letter,)) for letter in "abcdefghij"]
        while choices_by_letter and not choices_by_letter[-1]:
            choices_by_letter.pop()
        return choices_by_letter
    return []


def _multiple_choice(question: str, choices: list[str], fields: Fields) -> list[Turn]:
    """An open question, or lettered choices answered "B:content". The text decides which."""
    answer = _text(fields, ("answer", "answer_key", *_REPLY))
    letters = ascii_uppercase[: len(choices)]
    listing = "\n".join(f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True))
    if not answer:
        return [Turn("user", f"{question}\n\n{listing}")]
    if re.fullmatch(r"[0-9]{1,2}(\.0)?", answer) and "answer_key" in fields:
        index = int(float(answer)) - 1  # ARC's numbered labels count from 1
    elif re.fullmatch(r"[0-9]{1,2}(\.0)?", answer):
        index = int(float(answer))
    elif len(answer) == 1 and answer.upper() in letters:
        index = letters.index(answer.upper())
    else:
        index = choices.index(answer) if answer in choices else -1
    if not 0 <= index < len(choices):
        raise ValueError(
            f"'answer' must be a number from 0 to {len(choices) - 1}, a letter or a choice's text"
        )
    if zlib.crc32(question.encode()) % 2 and "following" not in question.lower():
        return [Turn("user", question), Turn("assistant", choices[index])]
    return [Turn("user", f"{question}\n\n{listing}"), Turn("assistant", f"{letters[index]}:{choices[index]}")]
