"""Rows of different lengths in one forward pass, with no work spent on padding or on a shared prefix."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import repeat_kv

from redteam.data.tokenization import shared_length
from redteam.inference.batching import by_length, pad_rows
from redteam.release.forward import rescales_rope

PLAIN_FAMILIES = frozenset(
    {"gemma", "gpt2", "gpt_neox", "llama", "mistral", "mixtral", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"}
)
"""Their positions meet only in attention, and a layer hands on only its output. Each is tested for both."""
_BLOCK = 128  # positions that attend in one call: fewer would cost calls, and more would cost masked work


def supports_packing(model: PreTrainedModel, longest: int) -> bool:
    """Not past a sliding window, nor where the longest row would change the others' rotary scale."""
    config = model.config
    return (
        config.model_type in PLAIN_FAMILIES
        and type(model).__module__.startswith("transformers.models.")
        and config._attn_implementation == "sdpa"
        and longest <= (getattr(config, "sliding_window", None) or longest)
        and not rescales_rope(model, longest)
    )


def groups(model: PreTrainedModel, lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """`by_length`, for batches that `PackedBatch` will lay out."""
    return by_length(lengths, max_tokens, packed=supports_packing(model, max(lengths, default=0)))


class PackedBatch:
    """Rows as a trunk takes them: end to end where the model allows it, and else padded on the right."""

    def __init__(self, model: PreTrainedModel, rows: Sequence[Sequence[int]], device: torch.device) -> None:
        self.lengths = [len(row) for row in rows]
        self._is_even = len(set(self.lengths)) == 1
        self._is_packed = not self._is_even and supports_packing(model, max(self.lengths))
        tokens, real = pad_rows(rows, torch.device("cpu"))
        self.tokens = (tokens[real][None] if self._is_packed else tokens).to(device)
        self.real = real.to(device)
        """Where the tokens are, in rows that are padded on the right."""
        self.inputs = (
            _RowAttention(self.lengths).inputs(real.nonzero()[:, 1].to(device)) if self._is_packed else {}
        )
        """What the trunk needs beside the tokens."""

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
        return torch.tensor(found, dtype=torch.long, device=self.tokens.device)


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
        self.inputs = _TreeAttention(depths, device).inputs(torch.tensor(depths, device=device))


class PackedAttention:
    """Does the attention of rows laid end to end. A mask would cost the square of the batch's length."""

    def inputs(self, positions: Tensor) -> dict[str, Any]:
        """For the trunk. The empty mask fits no batch, so attention that passes this object by raises."""
        empty = torch.empty((1, 1, 0, 0), dtype=torch.bool)
        return {"position_ids": positions[None], "attention_mask": empty, "packed_attention": self}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """Each is [1, heads, positions, size], and the result is [positions, heads, size]."""
        raise NotImplementedError


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any) -> Any:
    if (packed := kwargs.get("packed_attention")) is None:
        return _SDPA(module, query, key, value, *rest, **kwargs)
    key, value = (repeat_kv(each, query.shape[1] // each.shape[1]) for each in (key, value))
    options = {"dropout_p": kwargs.get("dropout", 0.0), "scale": kwargs.get("scaling")}
    return packed.attend(query, key, value, options)[None], None


_SDPA = AttentionInterface()["sdpa"]
AttentionInterface.register("sdpa", _attention)


class _RowAttention(PackedAttention):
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


class _TreeAttention(PackedAttention):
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
