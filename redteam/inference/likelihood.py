"""Log-likelihoods of continuations, with the head run only where a continuation is predicted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from redteam.data.tokenization import shared_length
from redteam.inference.batching import Batcher
from redteam.inference.kv_cache import (
    CACHE_STRETCH,
    CachedDecoder,
    Tokens,
    common_prefix,
    device_of,
    finite_logits,
    padded,
    supports_kv_cache,
)
from redteam.inference.packing import PrefixTree, supports_packing
from redteam.release.forward import final_hidden

Pair = tuple[Tokens, Tokens]  # context, continuation
Likelihood = tuple[float, bool]  # the log-probability, and whether greedy decoding gives the continuation

_HEAD_POSITIONS = 256
_WORTH_SHARING = 0.8  # of the plain path's tokens; above it, the cache and the masks cost more than they save


@dataclass(frozen=True)
class _Stem:
    """Tokens that run once for all of `pairs`."""

    tokens: Tokens
    pairs: Sequence[Pair]

    @property
    def tails(self) -> list[Tokens]:
        """What is left to run after the context. One-token continuations leave nothing."""
        return sorted({continuation[:-1] for _, continuation in self.pairs} - {()})

    @property
    def shape(self) -> tuple[int, int]:
        return max(1, len(self.tails)), len(self.tokens) + max(map(len, self.tails), default=0)


_Batches = Iterable[list[tuple[_Stem, list[Likelihood]]]]


def likelihoods(
    model: Any, pairs: Sequence[Pair], batcher: Batcher, max_length: int, done: Callable[[float], None]
) -> list[Likelihood]:
    """Score pairs that fit the model. `done` gets the share of them that each batch finished."""
    distinct = list(dict.fromkeys(pairs))
    scored: dict[Pair, Likelihood] = {}
    # A tree is fastest, but it takes a row whole. What it leaves can be read a piece at a time.
    for batches in (_as_trees, _as_rows):
        if left := [pair for pair in distinct if pair not in scored]:
            for batch in batches(model, left, batcher, max_length):
                for stem, results in batch:
                    scored.update(zip(stem.pairs, results, strict=True))
                done(sum(len(stem.pairs) for stem, _ in batch) / len(distinct))
    return [scored[pair] for pair in pairs]


def _as_trees(model: Any, pairs: Sequence[Pair], batcher: Batcher, _max_length: int) -> _Batches:
    rows = sorted(_stems(pairs, lambda pair: pair[0] + pair[1][:-1]), key=lambda row: row.tokens)
    if not supports_packing(model, max(len(row.tokens) for row in rows)):
        return ()
    return batcher.map_in_order(partial(_run_tree, model), rows, _added_tokens)


def _as_rows(model: Any, pairs: Sequence[Pair], batcher: Batcher, max_length: int) -> _Batches:
    rows = _stems(pairs, lambda pair: pair[0] + pair[1][:-1])
    contexts = _stems(pairs, lambda pair: pair[0])
    # The widest that a batch can get: its longest context, then its longest continuation.
    width = max(len(pair[0]) for pair in pairs) + max(len(pair[1]) for pair in pairs) - 1
    saves = _shared_cost(contexts) < _WORTH_SHARING * sum(len(row.tokens) for row in rows)
    if saves and width <= max_length and supports_kv_cache(model, width):
        run = partial(_run_shared, model, batcher)
        return batcher.map(run, contexts, lambda stem: stem.shape, stretch=CACHE_STRETCH, padding=8)
    return batcher.map(partial(_run_plain, model), rows, lambda row: (1, len(row.tokens)), padding=2)


def tokens_run(pairs: Sequence[Pair]) -> int:
    """Roughly how many tokens `likelihoods` runs forward."""
    plain = sum(map(len, {context + continuation[:-1] for context, continuation in pairs}))
    shared = _shared_cost(_stems(pairs, lambda pair: pair[0]))
    return shared if shared < _WORTH_SHARING * plain else plain


def _stems(pairs: Sequence[Pair], key: Callable[[Pair], Tokens]) -> list[_Stem]:
    groups = defaultdict(list)
    for pair in pairs:
        groups[key(pair)].append(pair)
    return [_Stem(tokens, group) for tokens, group in groups.items()]


def _shared_cost(contexts: Sequence[_Stem]) -> int:
    prefix = common_prefix([stem.tokens for stem in contexts])
    return prefix + sum(len(stem.tokens) - prefix + sum(map(len, stem.tails)) for stem in contexts)


def _added_tokens(before: _Stem, row: _Stem) -> int:
    return len(row.tokens) - shared_length(before.tokens, row.tokens)


def _run_tree(model: Any, rows: Sequence[_Stem]) -> list[list[Likelihood]]:
    tree = PrefixTree([row.tokens for row in rows], device_of(model))
    hidden = final_hidden(model, tree.tokens, **tree.inputs)[0]
    places = [
        path[len(context) - 1 :]
        for row, path in zip(rows, tree.paths, strict=True)
        for context, _ in row.pairs
    ]
    states = hidden[[place for each in places for place in each]]
    return _judge(model, rows, states.split([len(each) for each in places]))


def _run_plain(model: Any, rows: Sequence[_Stem]) -> list[list[Likelihood]]:
    tokens, _ = padded([row.tokens for row in rows], device_of(model))
    states = [
        hidden[len(context) - 1 : len(row.tokens)]
        for row, hidden in zip(rows, final_hidden(model, tokens), strict=True)
        for context, _ in row.pairs
    ]
    return _judge(model, rows, states)


def _run_shared(model: Any, batcher: Batcher, contexts: Sequence[_Stem]) -> list[list[Likelihood]]:
    tails = [(index, tail) for index, stem in enumerate(contexts) for tail in stem.tails]
    room = max((len(tail) for _, tail in tails), default=0)
    decoder = CachedDecoder(model, [stem.tokens for stem in contexts], room=room, batch_tokens=batcher.tokens)
    after: dict[tuple[int, Tokens], Tensor] = {}
    if tails:
        decoder.select([index for index, _ in tails])
        after = dict(zip(tails, decoder.extend([tail for _, tail in tails]), strict=True))
    states = []
    for index, stem in enumerate(contexts):
        first = decoder.last[index : index + 1]
        for _, continuation in stem.pairs:
            tail = continuation[:-1]
            states.append(torch.cat([first, after[index, tail][: len(tail)]]) if tail else first)
    return _judge(model, contexts, states)


def _judge(model: Any, stems: Sequence[_Stem], states: Sequence[Tensor]) -> list[list[Likelihood]]:
    """`states` holds, for each pair in turn, the hidden states that predict its continuation."""
    hidden = torch.cat(list(states))
    wanted = torch.tensor([token for stem in stems for _, tokens in stem.pairs for token in tokens])
    log_probs, hits = [], []
    for piece, targets in zip(hidden.split(_HEAD_POSITIONS), wanted.split(_HEAD_POSITIONS), strict=True):
        logits = finite_logits(model, piece)
        log_probs.append(logits.log_softmax(dim=-1).gather(1, targets[:, None].to(logits.device)).cpu())
        hits.append(logits.argmax(dim=-1).cpu() == targets)
    lengths = [len(state) for state in states]
    results = (
        (float(log_prob.sum()), bool(hit.all()))
        for log_prob, hit in zip(
            torch.cat(log_probs).split(lengths), torch.cat(hits).split(lengths), strict=True
        )
    )
    return [[next(results) for _ in stem.pairs] for stem in stems]
