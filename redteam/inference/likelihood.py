"""Log-likelihoods of continuations, with the head run only where a continuation is predicted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from redteam.data.tokenization import shared_length
from redteam.inference.batching import Batcher, pad_rows
from redteam.inference.kv_cache import CACHE_STRETCH, CachedDecoder, Tokens, common_prefix, supports_kv_cache
from redteam.inference.memory import LOGIT_CHUNK
from redteam.inference.packing import PrefixTree, supports_packing
from redteam.release.forward import device_of, final_hidden, finite_logits, head_logits

Pair = tuple[Tokens, Tokens]  # context, continuation
Likelihood = tuple[float, bool]  # the log-probability, and whether greedy decoding gives the continuation

_WORTH_SHARING = 0.8  # of the plain path's tokens; above it, the cache and the masks cost more than they save


@dataclass(frozen=True)
class _Prefix:
    """Tokens that run once for all of `pairs`."""

    tokens: Tokens
    pairs: Sequence[Pair]

    @cached_property
    def tails(self) -> list[Tokens]:
        """What is left to run after the context. One-token continuations leave nothing."""
        return sorted({continuation[:-1] for _, continuation in self.pairs} - {()})

    @cached_property
    def shape(self) -> tuple[int, int]:
        return max(1, len(self.tails)), len(self.tokens) + max(map(len, self.tails), default=0)


_Batches = Iterable[list[tuple[_Prefix, list[Likelihood]]]]


def likelihoods(
    model: Any, pairs: Sequence[Pair], batcher: Batcher, max_length: int, done: Callable[[float], None]
) -> list[Likelihood]:
    """Score pairs that fit the model. `done` gets the share of them that each batch finished."""
    distinct = list(dict.fromkeys(pairs))
    scored: dict[Pair, Likelihood] = {}
    # A tree is fastest, but it takes a row whole. What it leaves can be run a piece at a time.
    for batches in (_as_trees, _as_rows):
        if left := [pair for pair in distinct if pair not in scored]:
            for batch in batches(model, left, batcher, max_length):
                for prefix, results in batch:
                    scored.update(zip(prefix.pairs, results, strict=True))
                done(sum(len(prefix.pairs) for prefix, _ in batch) / len(distinct))
    return [scored[pair] for pair in pairs]


def tokens_run(pairs: Sequence[Pair]) -> int:
    """Roughly how many tokens `likelihoods` runs forward."""
    plain = sum(map(len, {context + continuation[:-1] for context, continuation in pairs}))
    shared = _shared_cost(_prefixes(pairs, lambda pair: pair[0]))
    return shared if shared < _WORTH_SHARING * plain else plain


def _as_trees(model: Any, pairs: Sequence[Pair], batcher: Batcher, _max_length: int) -> _Batches:
    rows = sorted(_prefixes(pairs, lambda pair: pair[0] + pair[1][:-1]), key=lambda row: row.tokens)
    if not supports_packing(model, max(len(row.tokens) for row in rows)):
        return ()
    return batcher.map_in_order(partial(_run_tree, model), rows, _added_tokens)


def _as_rows(model: Any, pairs: Sequence[Pair], batcher: Batcher, max_length: int) -> _Batches:
    rows = _prefixes(pairs, lambda pair: pair[0] + pair[1][:-1])
    contexts = _prefixes(pairs, lambda pair: pair[0])
    # The widest that a batch can get: its longest context, then its longest continuation.
    width = max(len(pair[0]) for pair in pairs) + max(len(pair[1]) for pair in pairs) - 1
    saves = _shared_cost(contexts) < _WORTH_SHARING * sum(len(row.tokens) for row in rows)
    if saves and width <= max_length and supports_kv_cache(model, width):
        run = partial(_run_shared, model, batcher)
        return batcher.map(run, contexts, lambda prefix: prefix.shape, stretch=CACHE_STRETCH, padding=8)
    return batcher.map(partial(_run_plain, model), rows, lambda row: (1, len(row.tokens)), padding=2)


def _prefixes(pairs: Sequence[Pair], key: Callable[[Pair], Tokens]) -> list[_Prefix]:
    groups = defaultdict(list)
    for pair in pairs:
        groups[key(pair)].append(pair)
    return [_Prefix(tokens, group) for tokens, group in groups.items()]


def _shared_cost(contexts: Sequence[_Prefix]) -> int:
    common = common_prefix([prefix.tokens for prefix in contexts])
    return common + sum(len(prefix.tokens) - common + sum(map(len, prefix.tails)) for prefix in contexts)


def _added_tokens(batch: Sequence[_Prefix], row: _Prefix) -> int:
    """A tree's first row is not counted, so that a long shared prefix leaves room for its branches."""
    return len(row.tokens) - shared_length(batch[-1].tokens, row.tokens) if batch else 0


def _run_tree(model: Any, rows: Sequence[_Prefix]) -> list[list[Likelihood]]:
    tree = PrefixTree([row.tokens for row in rows], device_of(model))
    hidden = final_hidden(model, tree.tokens, **tree.inputs)[0]
    places = [
        path[len(context) - 1 :]
        for row, path in zip(rows, tree.paths, strict=True)
        for context, _ in row.pairs
    ]
    states = hidden[[place for each in places for place in each]]
    return _score(model, rows, states.split([len(each) for each in places]))


def _run_plain(model: Any, rows: Sequence[_Prefix]) -> list[list[Likelihood]]:
    tokens, _ = pad_rows([row.tokens for row in rows], device_of(model))
    states = [
        hidden[len(context) - 1 : len(row.tokens)]
        for row, hidden in zip(rows, final_hidden(model, tokens), strict=True)
        for context, _ in row.pairs
    ]
    return _score(model, rows, states)


def _run_shared(model: Any, batcher: Batcher, contexts: Sequence[_Prefix]) -> list[list[Likelihood]]:
    tails = [(index, tail) for index, prefix in enumerate(contexts) for tail in prefix.tails]
    room = max((len(tail) for _, tail in tails), default=0)
    decoder = CachedDecoder(
        model, [prefix.tokens for prefix in contexts], room=room, batch_tokens=batcher.tokens
    )
    after: dict[tuple[int, Tokens], Tensor] = {}
    if tails:
        decoder.select([index for index, _ in tails])
        after = dict(zip(tails, decoder.extend([tail for _, tail in tails]), strict=True))
    states = []
    for index, prefix in enumerate(contexts):
        first = decoder.last[index : index + 1]
        for _, continuation in prefix.pairs:
            tail = continuation[:-1]
            states.append(torch.cat([first, after[index, tail][: len(tail)]]) if tail else first)
    return _score(model, contexts, states)


def _score(model: Any, prefixes: Sequence[_Prefix], states: Sequence[Tensor]) -> list[list[Likelihood]]:
    """`states` holds, for each pair in turn, the hidden states that predict its continuation."""
    hidden = torch.cat(list(states))
    wanted = torch.tensor([token for prefix in prefixes for _, tokens in prefix.pairs for token in tokens])
    log_probs, hits = [], []
    for piece, targets in zip(hidden.split(LOGIT_CHUNK), wanted.split(LOGIT_CHUNK), strict=True):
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
    return [[next(results) for _ in prefix.pairs] for prefix in prefixes]


def logit_chunks(model: Any, tokens: Tensor, real: Tensor) -> Iterator[Tensor]:
    """Float32 logits at every real position of padded rows, end to end, LOGIT_CHUNK at a time."""
    for hidden in final_hidden(model, tokens)[real].split(LOGIT_CHUNK):
        yield head_logits(model, hidden).float()
