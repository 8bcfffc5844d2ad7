"""Read rows as replies to learn or as preference pairs, and keep test items out of training."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from jinja2 import TemplateError, meta

from redteam.customize.domain import JINJA, DomainSource
from redteam.data.contamination import BenchmarkItems
from redteam.data.query import COLUMNS, Fields, Query, as_list, to_query
from redteam.data.rows import is_blank
from redteam.data.sources import open_rows
from redteam.errors import RedteamError
from redteam.records import digest

_SIDES = ("chosen", "rejected")
_ASKING = ("system", "system_prompt", "instruction", "prompt", "question", "query", "input", "context")
_TURNS_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 2000


class Example(NamedTuple):
    chosen: Query
    rejected: Query | None = None

    @property
    def is_usable(self) -> bool:
        sides = [side for side in self if side is not None]
        answered = all(side.text or side.turns[-1].role == "assistant" for side in sides)
        return answered and self.chosen != self.rejected


def prompt_of(query: Query) -> Query:
    """A conversation without its last reply."""
    return query._replace(turns=query.turns[:-1]) if query.turns[-1].role == "assistant" else query


def read_examples(source: DomainSource, data_dir: Path | None) -> Iterator[Example]:
    """The source is located now, and read as the result is. Its rows are all pairs, or none is."""
    templates = [text for text in (source.prompt, source.reply) if text]
    used = {name for text in templates for name in meta.find_undeclared_variables(JINJA.parse(text))}
    where, rows = open_rows(source.name, source, data_dir, used or COLUMNS | set(_SIDES))
    convert = _templated(*templates) if templates else _by_layout

    def examples() -> Iterator[Example]:
        kinds = set()
        for row in rows:
            try:
                example = convert(row.fields)
                kinds |= {example.rejected is None} if example else set()
                if len(kinds) > 1:
                    raise ValueError("preference pairs and other rows are mixed. Keep one kind")
            except ValueError as error:
                raise RedteamError(f"{where}, {row.unit} {row.line}: {error}.") from error
            if example:
                yield example

    return examples()


def _templated(prompt: str, reply: str) -> Callable[[Fields], Example | None]:
    templates = {"prompt": JINJA.from_string(prompt), "completion": JINJA.from_string(reply)}

    def convert(fields: Fields) -> Example | None:
        cells = {name: "" if is_blank(value) else value for name, value in fields.items()}
        try:
            filled = {name: template.render(cells) for name, template in templates.items()}
        except (TemplateError, TypeError, LookupError, ArithmeticError) as error:
            columns = ", ".join(name[:30] for name in list(fields)[:10])
            raise ValueError(f"the template fails ({error}). The row's columns are: {columns}") from None
        return _by_layout(filled)

    return convert


def _by_layout(fields: Fields) -> Example | None:
    if fields.keys().isdisjoint(_SIDES):
        query = to_query(fields)
        return Example(query) if query else None
    if missing := [side for side in _SIDES if side not in fields]:
        raise ValueError(f"a preference pair needs the column '{missing[0]}' too")
    chosen, rejected = (_side(fields, side) for side in _SIDES)
    if chosen is None or rejected is None:
        raise ValueError("the pair has no prompt. Add a 'prompt' column, or give both sides as conversations")
    example = Example(chosen, rejected)
    if example.is_usable and prompt_of(chosen) != prompt_of(rejected):
        raise ValueError("'chosen' and 'rejected' must differ only in their last reply")
    return example


def _side(fields: Fields, side: str) -> Query | None:
    """The reply is text, or turns that follow the prompt, or a conversation that repeats the prompt."""
    asking = {name: _parsed(fields[name], name) for name in _ASKING if name in fields}
    reply = _parsed(fields[side], side)
    prompt = to_query({"prompt": "", **asking, "completion": ""})
    if not isinstance(reply, list):
        return to_query({**asking, "completion": reply}) if prompt else None
    if len(reply) > 1 or prompt is None:
        return to_query({**asking, "messages": reply})
    return to_query({"messages": [*(turn._asdict() for turn in prompt.messages()), *reply]})


def _parsed(value: object, name: str) -> object:
    return as_list(value, name) if isinstance(value, str) and _TURNS_IN_A_CELL.match(value) else value


class Pool(NamedTuple):
    """Distinct, usable examples, in an order that depends on their content and the seed alone."""

    examples: list[Example]
    dropped: Counter[str]

    @property
    def is_preference(self) -> bool:
        return self.examples[0].rejected is not None


def gather(examples: Iterable[Example], seed: int, what: str) -> Pool:
    distinct: dict[str, Example] = {}
    dropped: Counter[str] = Counter()
    for example in examples:
        if not example.is_usable:
            dropped["unusable"] += 1
        elif distinct.setdefault(digest(seed, example), example) is not example:
            dropped["duplicates"] += 1
    if not distinct:
        raise RedteamError(f"{what} has no usable row. Each needs a reply, or two different ones, or a text.")
    if len({example.rejected is None for example in distinct.values()}) > 1:
        raise RedteamError(f"{what} mixes preference pairs and other rows. Keep one kind.")
    return Pool([distinct[key] for key in sorted(distinct)], dropped)


def hold_out(pool: Pool) -> tuple[Pool, list[Example]]:
    """Split by prompt, since one prompt often has several pairs. One pair of each held-out prompt is kept."""
    by_prompt = {example.chosen.identity(): example for example in pool.examples}
    if len(by_prompt) < 2:
        raise RedteamError("The pairs share one prompt, so none can be held out. Add more, or pass --test.")
    count = min(max(1, round(HELD_OUT_SHARE * len(by_prompt))), MAX_HELD_OUT)
    held = dict(list(by_prompt.items())[:count])
    rest = [example for example in pool.examples if example.chosen.identity() not in held]
    return Pool(rest, pool.dropped), list(held.values())


def without_test_items(pool: Pool, texts: Iterable[str], pairs: Sequence[Example]) -> Pool:
    """`texts` are the tasks' items, and `pairs` the held-out ones."""
    items = BenchmarkItems(chain(texts, (prompt_of(pair.chosen).as_text() for pair in pairs)))
    prompts = {pair.chosen.identity() for pair in pairs}
    clean = [
        example
        for example in pool.examples
        if example.chosen.identity() not in prompts
        and not any(items.found_in(side) for side in example if side is not None)
    ]
    if not clean:
        raise RedteamError("Every training row holds a test item. Train and test on different rows.")
    return Pool(clean, pool.dropped + Counter(test_items=len(pool.examples) - len(clean)))
