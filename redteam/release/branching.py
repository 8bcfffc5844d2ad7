"""Rows that open alike in one forward pass, with each shared opening run once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from redteam.data.encoding import shared_length
from redteam.release.packing import OwnAttention

_BLOCK = 128  # positions that attend in one call: fewer would cost calls, and more would cost masked work


class Tree:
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
