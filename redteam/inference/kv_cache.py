"""Feed token rows to a model, keeping its attention cache so that shared text runs only once."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from redteam.errors import RedteamError
from redteam.release.forward import head_logits, trunk_of

Tokens = tuple[int, ...]

# A cached token takes far less memory than one being run, so a batch that is fed in pieces may be larger.
CACHE_STRETCH = 8


def device_of(model: Any) -> torch.device:
    """Not `model.device`: layers that stream from disk sit on the meta device."""
    device: torch.device = model.get_input_embeddings().weight.device
    return device


def require_finite(logits: Tensor) -> Tensor:
    if not bool(torch.isfinite(torch.stack(logits.aminmax())).all()):
        raise RedteamError(
            "The model gave NaN or infinite logits, so it can't be scored. "
            "Check its weights, or run it at a higher precision."
        )
    return logits


def finite_logits(model: Any, hidden: Tensor) -> Tensor:
    return require_finite(head_logits(model, hidden)).float()


def padded(rows: Sequence[Tokens], device: torch.device, *, left: bool = False) -> tuple[Tensor, Tensor]:
    """The rows as one tensor, and the mask of their real tokens."""
    width = max(map(len, rows))
    tokens, mask = [], []
    for row in rows:
        gap, real = (0,) * (width - len(row)), (1,) * len(row)
        tokens.append(gap + row if left else row + gap)
        mask.append(gap + real if left else real + gap)
    return torch.tensor(tokens, device=device), torch.tensor(mask, device=device)


def common_prefix(rows: Sequence[Tokens]) -> int:
    """How many leading tokens all rows share, leaving each row at least one of its own."""
    first, last = min(rows), max(rows)
    most = min(map(len, rows)) - 1
    return next((index for index in range(most) if first[index] != last[index]), most)


def supports_kv_cache(model: Any, length: int) -> bool:
    """Whether a `Reading` of `length` tokens gives what one plain pass would.

    Not for recurrent state, positions that can't be set, or rotary scales that depend on the length.
    """
    if (
        not {"cache", "position_ids", "attention_mask"}
        <= inspect.signature(trunk_of(model).forward).parameters.keys()
    ):
        return False
    if not model._supports_default_dynamic_cache():
        return False
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and length > rope.get("original_max_position_embeddings", 0):
        return False
    layers = DynamicCache(config=model.config).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


class _RoomyLayer(DynamicLayer):  # type: ignore[misc]
    """Appends in place. The stock layer copies all that it holds at each token, which dominates decoding."""

    _SPARE = 32
    _stores: tuple[Tensor, ...] = ()
    keys: Tensor
    values: Tensor

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[-2]
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        if not self._stores or end > self._stores[0].shape[-2]:
            self._stores = tuple(
                new.new_empty((*new.shape[:-2], end + self._SPARE, new.shape[-1])) for new in (keys, values)
            )
            if start:
                self._stores[0][..., :start, :], self._stores[1][..., :start, :] = self.keys, self.values
        self._stores[0][..., start:end, :], self._stores[1][..., start:end, :] = keys, values
        self.keys, self.values = (store[..., :end, :] for store in self._stores)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        super().reorder_cache(rows)
        self._stores = ()


class CachedDecoder:
    """Rows that the model has read so far. `last` holds each row's latest final hidden state."""

    def __init__(self, model: Any, rows: Sequence[Tokens], *, room: int, batch_tokens: int) -> None:
        """Read `rows`, which at most `room` more tokens will follow."""
        self._model = model
        self._batch_tokens = batch_tokens
        self._device = device_of(model)
        self._cache = DynamicCache(config=model.config)
        self._cache.layers = [
            _RoomyLayer() if type(layer) is DynamicLayer else layer for layer in self._cache.layers
        ]
        # Padding that follows a shared prefix would use up places in a sliding window.
        fits_window = max(map(len, rows)) + room <= self._window()
        shared = common_prefix(rows) if len(rows) > 1 and fits_window else 0
        self._mask = torch.ones((1 if shared else len(rows), 0), dtype=torch.long, device=self._device)
        if shared:
            self.extend([rows[0][:shared]])
            self.select([0] * len(rows))
        for hidden in self._feed(*padded([row[shared:] for row in rows], self._device, left=True)):
            self.last: Tensor = hidden[:, -1].clone()

    def select(self, rows: Sequence[int]) -> None:
        """Go on with these rows only. A row may be named several times."""
        index = torch.tensor(rows, device=self._device)
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]

    def extend(self, rows: Sequence[Tokens]) -> Tensor:
        """Read more tokens on each row, and return their final hidden states, padded on the right."""
        return torch.cat(list(self._feed(*padded(rows, self._device))), dim=1)

    def _feed(self, tokens: Tensor, mask: Tensor) -> Iterator[Tensor]:
        step = max(1, self._batch_tokens // len(tokens))
        for piece, piece_mask in zip(tokens.split(step, dim=1), mask.split(step, dim=1), strict=True):
            self._mask = torch.cat([self._mask, piece_mask], dim=1)
            positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -piece.shape[1] :]
            hidden = trunk_of(self._model)(
                input_ids=piece,
                attention_mask=self._mask,
                position_ids=positions,
                cache=self._cache,
                use_cache=True,
            )[0]
            if self._cache.get_seq_length() != self._mask.shape[1]:
                raise RedteamError(
                    f"{type(self._model).__name__} did not use the attention cache that it was given, so its "
                    "scores would be wrong. Please report this architecture."
                )
            yield hidden

    def _window(self) -> int:
        windows = [getattr(layer, "sliding_window", None) for layer in self._cache.layers]
        windows.append(getattr(self._model.config, "window_size", None))  # GPT-Neo's local attention
        return min((window for window in windows if isinstance(window, int)), default=sys.maxsize)
