"""Short, generated, open-vocabulary tasks that need no data set.

A prompt needs more than its last word, so that word-pair statistics answer almost none.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from random import Random
from typing import Any

from redteam.records import Record, derive_seed
from redteam.scoring.catalogue import read_packaged

Item = tuple[str, str]  # a prompt, and the word that follows it


class _Relation(Record):
    prompt: str
    pairs: str


class _Words(Record):
    nouns: str
    names: str
    series: tuple[str, ...]
    phrases: str
    facts: tuple[_Relation, ...]


def probe_config(name: str) -> dict[str, Any]:
    """An lm-eval task that is right, like LAMBADA, when greedy decoding gives the whole answer."""
    return {
        "task": name,
        "output_type": "loglikelihood",
        "test_split": "test",
        "doc_to_text": "prompt",
        "doc_to_target": "target",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


def probe_rows(name: str, count: int, seed: int) -> list[dict[str, str]]:
    items = islice(_GENERATORS[name](_words(), Random(derive_seed(name, seed))), count)
    return [{"prompt": prompt, "target": f" {word}", "text": f"{prompt} {word}"} for prompt, word in items]


@cache
def _words() -> _Words:
    return read_packaged("probe_words", _Words)


def _shuffled(items: list[Any], random: Random) -> list[Any]:
    return random.sample(items, len(items))


def _entries(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(";") if entry.strip()]


def _copy(words: _Words, random: Random) -> Iterator[Item]:
    nouns = words.nouns.split()
    for answer in _shuffled(nouns, random):
        first, second, *_ = (noun for noun in random.sample(nouns, 3) if noun != answer)
        yield f"Repeat: {first} {second} {answer}. Repeat: {first} {second}", answer


def _recall(words: _Words, random: Random) -> Iterator[Item]:
    for answer in _shuffled(words.nouns.split(), random):
        giver, taker = random.sample(words.names.split(), 2)
        yield f"{giver} found the {answer}. {taker} also found the", answer


def _sequence(words: _Words, random: Random) -> Iterator[Item]:
    runs = [series.split() for series in words.series]
    runs.append([str(number) for number in range(1, 200)])
    runs += [[str(number) for number in range(start, 100, 2)] for start in (1, 2)]
    runs += [[str(number) for number in range(step, 20 * step + 1, step)] for step in (5, 10)]
    items = [(", ".join(run[at - 3 : at]) + ",", run[at]) for run in runs for at in range(3, len(run))]
    return iter(_shuffled(items, random))


def _phrases(words: _Words, random: Random) -> Iterator[Item]:
    for phrase in _shuffled(_entries(words.phrases), random):
        prompt, _, word = phrase.rpartition(" ")
        yield prompt, word


def _facts(words: _Words, random: Random) -> Iterator[Item]:
    items = []
    for relation in words.facts:
        for pair in _entries(relation.pairs):
            subject, _, answer = pair.rpartition(" ")
            items.append((relation.prompt.format(subject), answer))
    return iter(_shuffled(items, random))


_GENERATORS: dict[str, Callable[[_Words, Random], Iterator[Item]]] = {
    "probe_copy": _copy,
    "probe_recall": _recall,
    "probe_sequence": _sequence,
    "probe_phrases": _phrases,
    "probe_facts": _facts,
}
