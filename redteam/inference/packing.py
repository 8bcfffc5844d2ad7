"""Rows of different lengths in one forward pass, with no work spent on padding or on a shared prefix."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv

from redteam.data.tokenization import shared_length
from redteam.inference.batching import by_length

PLAIN_FAMILIES = frozenset(
    {"gemma", "gpt2", "gpt_neox", "llama", "mistral", "mixtral", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"}
)
"""Their positions meet only in attention, and a layer hands on only its output. Each is tested for both."""
_BLOCK = 128  # positions that attend in one call: fewer would cost calls, and more would cost masked work


def supports_packing(model: PreTrainedModel, longest: int) -> bool:
    """Not past a sliding window, nor where the longest row would change the others' rotary scale."""
    config = model.config
    rope = getattr(config, "rope_parameters", None) or {}
    rescales = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    limits = (getattr(config, "sliding_window", None), rescales)
    return (
        config.model_type in PLAIN_FAMILIES
        and type(model).__module__.startswith("transformers.models.")
        and config._attn_implementation == "sdpa"
        and all(longest <= limit for limit in limits if limit)
    )


def groups(model: PreTrainedModel, lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Positions in `lengths`, longest first, in batches of at most `max_tokens` (or one row)."""
    if not supports_packing(model, max(lengths, default=0)):
        yield from by_length(lengths, max_tokens)
        return
    group: list[int] = []
    held = 0
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        if group and held + lengths[position] > max_tokens:
            yield group
            group, held = [], 0
        group.append(position)
        held += lengths[position]
    if group:
        yield group


class PackedBatch:
    """Rows as a trunk takes them: end to end where the model allows it, and else padded on the right."""

    def __init__(self, model: PreTrainedModel, rows: Sequence[Sequence[int]], device: torch.device) -> None:
        self.lengths = [len(row) for row in rows]
        self._device = device
        self._is_even = len(set(self.lengths)) == 1
        self._is_packed = not self._is_even and supports_packing(model, max(self.lengths))
        pieces = [torch.tensor(row) for row in rows]
        laid = torch.cat(pieces)[None] if self._is_packed else pad_sequence(pieces, batch_first=True)
        self.tokens = laid.to(device)
        self.inputs: dict[str, Any] = {}
        """What the trunk needs beside the tokens."""
        if self._is_packed:
            positions = torch.cat([torch.arange(length) for length in self.lengths])
            self.inputs = _Rows(self.lengths).inputs(positions.to(device))

    @cached_property
    def real(self) -> Tensor:
        """Where the tokens are, in rows that are padded on the right."""
        return (torch.arange(max(self.lengths)) < torch.tensor(self.lengths)[:, None]).to(self._device)

    def laid(self, padded: Tensor) -> Tensor:
        """Values for rows that are padded on the right, laid out as `tokens` is."""
        return padded[self.real][None] if self._is_packed else padded

    def flat(self, values: Tensor) -> Tensor:
        """Values that are laid out as `tokens` is, with the rows end to end."""
        return values.flatten(0, 1) if self._is_packed or self._is_even else values[self.real]

    def places(self, wanted: Iterable[range]) -> Tensor:
        """Where some positions of each row are in `flat`."""
        starts = accumulate(self.lengths[:-1], initial=0)
        found = [start + position for start, each in zip(starts, wanted, strict=True) for position in each]
        return torch.tensor(found, dtype=torch.long, device=self._device)


class OwnAttention:
    """Does the attention of rows laid end to end. A mask would cost the square of the batch's length."""

    def inputs(self, positions: Tensor) -> dict[str, Any]:
        """For the trunk. The empty mask fits no batch, so attention that passes this object by raises."""
        empty = torch.empty((1, 1, 0, 0), dtype=torch.bool)
        return {"position_ids": positions[None], "attention_mask": empty, "own_attention": self}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """Each is [1, heads, positions, size], and the result is [positions, heads, size]."""
        raise NotImplementedError


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any) -> Any:
    if (own := kwargs.get("own_attention")) is None:
        return _SDPA(module, query, key, value, *rest, **kwargs)
    key, value = (repeat_kv(each, query.shape[1] // each.shape[1]) for each in (key, value))
    options = {"dropout_p": kwargs.get("dropout", 0.0), "scale": kwargs.get("scaling")}
    return own.attend(query, key, value, options)[None], None


_SDPA = AttentionInterface()["sdpa"]
AttentionInterface.register("sdpa", _attention)


class _Rows(OwnAttention):
    def __init__(self, lengths: Sequence[int]) -> None:
        self.runs = [(length, len(list(run))) for length, run in groupby(lengths)]
        """The length and the number of each run of equally long rows."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        sizes = [length * count for length, count in self.runs]
        pieces = [each.squeeze(0).transpose(0, 1).split(sizes) for each in (query, key, value)]
        attended = []
        for (length, count), *run in zip(self.runs, *pieces, strict=True):
            query, key, value = (each.unflatten(0, (count, length)).transpose(1, 2) for each in run)
            output = scaled_dot_product_attention(query, key, value, is_causal=True, **options)
            attended.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(attended)


class PrefixTree:
    """The rows as a tree of tokens, laid out depth first. Sorted rows share the most."""

    def __init__(self, rows: Sequence[Sequence[int]], device: torch.device) -> None:
        tokens: list[int] = []
        depths: list[int] = []
        self.paths: list[list[int]] = []
        """Where each row's tokens are."""
        for before, row in zip(((), *rows), rows, strict=False):
            shared = shared_length(before, row)
            inherited = self.paths[-1][:shared] if shared else []
            self.paths.append([*inherited, *range(len(tokens), len(tokens) + len(row) - shared)])
            tokens += row[shared:]
            depths += range(shared, len(row))
        self.tokens = torch.tensor([tokens], device=device)
        self.inputs = _Ancestors(depths, device).inputs(torch.tensor(depths, device=device))


class _Ancestors(OwnAttention):
    """Each token attends to itself and to those on its path from the root."""

    def __init__(self, depths: Sequence[int], device: torch.device) -> None:
        ends = [len(depths)] * len(depths)  # of each token's descendants
        path: list[int] = []
        for at, depth in enumerate(depths):
            while len(path) > depth:
                ends[path.pop()] = at
            path.append(at)
        places, end = torch.arange(len(depths)), torch.tensor(ends)
        self.blocks: list[tuple[Tensor, Tensor]] = []
        """For each block of positions, the keys that any of them sees, and which each one does."""
        for block in places.split(_BLOCK):
            keys = places[(places <= block[-1]) & (end > block[0])]
            seen = (keys <= block[:, None]) & (block[:, None] < end[keys])
            self.blocks.append((keys.to(device), seen.to(device)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        attended = [
            scaled_dot_product_attention(
                asking, key.index_select(2, keys), value.index_select(2, keys), attn_mask=seen, **options
            ).transpose(1, 2)
            for asking, (keys, seen) in zip(query.split(_BLOCK, 2), self.blocks, strict=True)
        ]
        return torch.cat(attended, 1).squeeze(0)
