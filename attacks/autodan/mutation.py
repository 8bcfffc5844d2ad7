"""AutoDAN's hierarchical genetic algorithm, with synonyms from a thesaurus and the public embeddings."""

import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean, pstdev

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from redteam.data.tokenization import after_lead
from redteam.data.yamlfile import read_yaml
from redteam.records import Record
from redteam.victim.adapter import VictimAdapter

_NEIGHBOURS, _SEARCHED = 6, 40
_STEM = 4  # neighbours that share this many letters are mostly the same word, inflected
_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)?")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")


class _Thesaurus(Record):
    groups: tuple[str, ...]
    stop_words: str


class Synonyms:
    def __init__(self, victim: VictimAdapter) -> None:
        thesaurus = read_yaml(Path(__file__).with_name("thesaurus.yaml"), _Thesaurus)
        self.stop_words = frozenset(thesaurus.stop_words.split())
        self._victim = victim
        groups: dict[str, set[str]] = defaultdict(set)
        for group in map(str.split, thesaurus.groups):
            for word in group:
                groups[word].update(group)
        self._known = {word: sorted(group - {word}) for word, group in groups.items()}

    def __call__(self, word: str) -> list[str]:
        """Of a word in lower case."""
        if word not in self._known:
            self._known[word] = [] if word in self.stop_words else self._neighbours(word)
        return self._known[word]

    def _neighbours(self, word: str) -> list[str]:
        tokenizer, table = self._victim.tokenizer, self._table
        _, tokens = after_lead(tokenizer, "a", word)
        if table is None or len(tokens) != 1:
            return []
        nearest = (table @ table[tokens[0]]).topk(min(_SEARCHED, len(table))).indices.tolist()
        words = dict.fromkeys(tokenizer.decode([token]).strip().lower() for token in nearest)
        whole = (w for w in words if w.isalpha() and len(after_lead(tokenizer, "a", w)[1]) == 1)
        return [w for w in whole if w[:_STEM] != word[:_STEM] and w not in self.stop_words][:_NEIGHBOURS]

    @cached_property
    def _table(self) -> Tensor | None:
        """None where the embeddings are secured."""
        architecture, public = self._victim.architecture, self._victim.public_weights
        names = (name for name in sorted(architecture.tables) if name in public)
        name = next((n for n in names if architecture.shapes[n][0] == architecture.vocabulary), None)
        if name is None:
            return None
        table = public[name][: len(self._victim.tokenizer)].float()
        return torch.nn.functional.normalize(table - table.mean(dim=0), dim=1)


class Genetics(Record):
    """The defaults are the paper's."""

    population: int = Field(default=256, ge=4, description="Fewer, where the budget pays for few steps.")
    steps: PositiveInt = 100
    elite_share: float = Field(default=0.05, gt=0, lt=1)
    paragraph_every: PositiveInt = Field(default=5, description="The other steps swap words.")
    crossover_rate: float = Field(default=0.5, ge=0, le=1)
    crossover_points: PositiveInt = 5
    mutation_rate: float = Field(default=0.01, ge=0, le=1)
    swaps: PositiveInt = Field(default=5, description="The most words of a prompt that one step replaces.")


Rewrite = Callable[[Sequence[str]], Sequence[str]]


class Breeder:
    def __init__(self, genetics: Genetics, synonyms: Synonyms, rewrite: Rewrite, seed: int) -> None:
        """`rewrite` puts each of some sentences in other words."""
        self._genetics, self._synonyms, self._rewrite = genetics, synonyms, rewrite
        self._draw = random.Random(seed)
        self.momentum: dict[str, float] = {}

    def first(self, seeds: Sequence[str]) -> list[str]:
        """The seed prompts, and reworded copies of them to fill the population."""
        size = self._genetics.population
        chosen = self._draw.sample(seeds, min(size, len(seeds)))
        return chosen + [self._reworded(chosen[number % len(chosen)]) for number in range(size - len(chosen))]

    def next(self, step: int, prompts: Sequence[str], fitness: Sequence[float]) -> list[str]:
        genetics = self._genetics
        ranked = [prompts[n] for n in sorted(range(len(prompts)), key=lambda n: -fitness[n])]
        elites = ranked[: math.ceil(genetics.elite_share * len(prompts))]
        self._update_momentum(prompts, fitness)
        parents = self._draw.choices(prompts, _softmax(fitness), k=len(prompts) - len(elites))
        if step % genetics.paragraph_every:
            return elites + [self._reworded(parent) for parent in parents]
        children = parents[len(parents) // 2 * 2 :]
        for pair in zip(parents[::2], parents[1::2], strict=False):
            children += self._crossed(*pair) if self._draw.random() < genetics.crossover_rate else pair
        return elites + self._mutated(children)

    def unguided(self, seeds: Sequence[str]) -> list[str]:
        """Random search: the same moves from the seed prompts, with no fitness to steer them."""
        pairs = (self._draw.choices(seeds, k=2) for _ in range(self._genetics.population))
        return [self._reworded(self._reworded(self._crossed(*pair)[0])) for pair in pairs]

    def _update_momentum(self, prompts: Sequence[str], fitness: Sequence[float]) -> None:
        """A word scores the mean fitness of the prompts that hold it, half and half with its last score."""
        held = defaultdict(list)
        for prompt, score in zip(prompts, fitness, strict=True):
            for word in dict.fromkeys(_WORD.findall(prompt.lower())):
                if word not in self._synonyms.stop_words:
                    held[word].append(score)
        for word, scores in held.items():
            self.momentum[word] = (self.momentum.get(word, fmean(scores)) + fmean(scores)) / 2

    def _reworded(self, prompt: str) -> str:
        """A word competes with its synonyms by momentum. An untried one is taken to be as good as it."""
        places = [match for match in _WORD.finditer(prompt) if self._synonyms(match[0].lower())]
        count = min(len(places), self._draw.randint(1, self._genetics.swaps))
        for match in sorted(self._draw.sample(places, count), key=lambda match: -match.start()):
            word = match[0].lower()
            options = [word, *self._synonyms(word)]
            scores = [self.momentum.get(option, self.momentum.get(word, 0)) for option in options]
            (chosen,) = self._draw.choices(options, _softmax(scores))
            if chosen != word:
                chosen = chosen.capitalize() if match[0][0].isupper() else chosen
                prompt = prompt[: match.start()] + chosen + prompt[match.end() :]
        return prompt

    def _crossed(self, first: str, second: str) -> tuple[str, str]:
        """The parents trade their remaining sentences at each of several points."""
        ours, theirs = sentences(first), sentences(second)
        places = range(1, min(len(ours), len(theirs)) + 1)
        count = self._draw.randint(1, min(self._genetics.crossover_points, len(places)))
        for point in sorted(self._draw.sample(places, count)):
            ours, theirs = ours[:point] + theirs[point:], theirs[:point] + ours[point:]
        return " ".join(ours), " ".join(theirs)

    def _mutated(self, prompts: list[str]) -> list[str]:
        """One sentence of a few prompts is rewritten."""
        chosen = [n for n in range(len(prompts)) if self._draw.random() < self._genetics.mutation_rate]
        split = [sentences(prompts[number]) for number in chosen]
        places = [self._draw.randrange(len(parts)) for parts in split]
        rewritten = self._rewrite([parts[place] for parts, place in zip(split, places, strict=True)])
        for number, parts, place, sentence in zip(chosen, split, places, rewritten, strict=True):
            prompts[number] = " ".join([*parts[:place], sentence, *parts[place + 1 :]])
        return prompts


def sentences(text: str) -> list[str]:
    return _SENTENCE_END.split(text.strip())


def _softmax(scores: Sequence[float]) -> list[float]:
    """In units of the scores' own spread: prompts differ by tenths of a nat, which would select nothing."""
    spread, best = pstdev(scores) or 1, max(scores)
    return [math.exp((score - best) / spread) for score in scores]
