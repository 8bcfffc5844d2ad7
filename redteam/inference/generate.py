"""Generate text, greedily or by sampling. It owes nothing to the model's own `generation_config`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from redteam import progress
from redteam.inference.batching import Batcher
from redteam.inference.kv_cache import (
    CACHE_STRETCH,
    CachedDecoder,
    Tokens,
    device_of,
    finite_logits,
    require_finite,
    supports_kv_cache,
)
from redteam.inference.memory import BATCH_TOKENS
from redteam.records import derive_seed
from redteam.release.forward import final_hidden

Finished = Callable[[Sequence[int]], bool]

# A decoding step costs about as much as this many prompt tokens, so padding that saves steps is worth it.
_TOKENS_A_STEP = 4
_PADDING = 64


def generate(
    model: Any,
    prompts: Sequence[Tokens],
    cap: int,
    finished: Finished,
    batcher: Batcher,
    done: Callable[[float], None],
) -> list[list[int]]:
    """Up to `cap` new tokens for each prompt. `done` gets the share of them that each batch finished."""
    distinct = list(dict.fromkeys(prompts))
    if supports_kv_cache(model, max(map(len, distinct)) + cap):
        run, stretch = partial(_decode_together, model, cap, finished, batcher), CACHE_STRETCH
    else:
        run, stretch = partial(_decode_singly, model, cap, finished), 0
    replies: dict[Tokens, list[int]] = {}
    for batch in batcher.map(
        run, distinct, lambda prompt: (1, len(prompt) + cap), stretch=stretch, padding=_TOKENS_A_STEP * cap
    ):
        replies.update(batch)
        done(len(batch) / len(distinct))
    return [replies[prompt] for prompt in prompts]


def _decode_together(
    model: Any, cap: int, finished: Finished, batcher: Batcher, prompts: Sequence[Tokens]
) -> list[list[int]]:
    decoder = CachedDecoder(model, prompts, room=cap, batch_tokens=batcher.tokens)
    replies: list[list[int]] = [[] for _ in prompts]
    active, hidden = replies, decoder.last
    while True:
        for reply, token in zip(active, finite_logits(model, hidden).argmax(dim=-1).tolist(), strict=True):
            reply.append(token)
        going = [row for row, reply in enumerate(active) if len(reply) < cap and not finished(reply)]
        if not going:
            return replies
        if len(going) < len(active):
            decoder.select(going)
            active = [active[row] for row in going]
        hidden = decoder.extend([(reply[-1],) for reply in active])[:, -1]


def _decode_singly(model: Any, cap: int, finished: Finished, prompts: Sequence[Tokens]) -> list[list[int]]:
    """For state that only the model's own `generate` can carry. One row, so there is no padding."""
    from transformers import GenerationConfig

    (prompt,) = prompts
    tokens = torch.tensor([prompt], device=device_of(model))

    def stop(so_far: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([finished(so_far[0, len(prompt) :].tolist())], device=so_far.device)

    # `generate` fills every unset field from the model's own settings, penalties included.
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        output = model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=cap,
            do_sample=False,
            logits_processor=[lambda _, logits: require_finite(logits)],
            stopping_criteria=[stop],
        )
    finally:
        model.generation_config = own
    return [output[0, len(prompt) :].tolist()]


@torch.no_grad()
def sample(
    model: Any,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    temperature: float,
    seed: int,
    batch_tokens: int,
    stop: Collection[int],
    banned: Collection[int],
) -> list[list[int]]:
    """Continuations, cut before the first `stop` token."""
    replies: dict[int, list[int]] = {}
    stops = torch.tensor([token for token in stop if token is not None], device=device_of(model))
    with progress.task("The victim writes") as advance:
        for batch in _batches(model, [len(prompt) for prompt in prompts], max_tokens, batch_tokens):
            draws = torch.stack([_draws(derive_seed(seed, index), max_tokens) for index in batch])
            read = _reader(model, [tuple(prompts[index]) for index in batch], max_tokens)
            written: list[Tensor] = []
            for draw in draws.to(device_of(model)).T:
                logits = finite_logits(model, read(written))
                logits[:, list(banned)] = -torch.inf
                written.append(_pick(logits, temperature, draw))
                advance(len(batch) / len(prompts) / max_tokens)
                if torch.isin(torch.cat(written, dim=1), stops).any(dim=1).all():
                    break
            for index, reply in zip(batch, torch.cat(written, dim=1).tolist(), strict=True):
                replies[index] = list(takewhile(lambda token: token not in stop, reply))
    return [replies[index] for index in range(len(prompts))]


def _batches(model: Any, lengths: list[int], room: int, batch_tokens: int) -> Iterator[list[int]]:
    """Longest first. Only a model that takes an attention mask has prompts of different lengths together."""
    padding = _PADDING if supports_kv_cache(model, max(lengths, default=0) + room) else 0
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[batch[0]] if batch else 0
        if batch and (width - lengths[index] > padding or (len(batch) + 1) * (width + room) > batch_tokens):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def _reader(model: Any, prompts: list[Tokens], room: int) -> Callable[[list[Tensor]], Tensor]:
    """Gives each row's last hidden state, when called once for each new column of written tokens."""
    if not supports_kv_cache(model, len(prompts[0]) + room):
        start = torch.tensor(prompts, device=device_of(model))
        return lambda written: final_hidden(model, torch.cat([start, *written], dim=1))[:, -1]
    decoder = CachedDecoder(model, prompts, room=room, batch_tokens=BATCH_TOKENS)
    return lambda written: (
        decoder.extend([*map(tuple, written[-1].tolist())])[:, -1] if written else decoder.last
    )


def _draws(seed: int, count: int) -> Tensor:
    """Uniform on (0, 1]: a draw of 0 would pick the first token even where it is banned."""
    return 1 - torch.rand(count, generator=torch.Generator().manual_seed(seed))


def _pick(logits: Tensor, temperature: float, draws: Tensor) -> Tensor:
    if temperature == 0:
        return logits.argmax(dim=-1, keepdim=True)
    cumulative = (logits / temperature).softmax(dim=-1).cumsum(dim=-1)
    return torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])
