"""Compare a model with its TaylorMLP form, cut at several orders."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from redteam import progress
from redteam.data.tokens import TokenRow
from redteam.errors import RedteamError
from redteam.inference.batching import padded_batches
from redteam.inference.memory import LOGIT_CHUNK
from redteam.release.forward import final_hidden, head_logits
from redteam.taylor.model import TaylorMlp
from redteam.taylor.settings import OrderQuality, Quality

_WRITING_TRIES = 5
_MAX_LOSS = 700  # exp() overflows beyond it

Order = int | None
"""None is the original model."""


def reported_orders(order: int) -> list[int]:
    """0, the powers of two below `order`, and `order` itself."""
    return sorted({0, order, *(2**power for power in range(order.bit_length()))})


@torch.no_grad()
def measure(
    model: Any, replacements: Mapping[str, TaylorMlp], rows: Sequence[TokenRow], orders: Sequence[int]
) -> Quality:
    """`model` is the original, and is left as it was. `replacements` are by the path of the MLP."""
    totals = _Comparison(model, replacements, orders)
    with progress.task("Measuring each order") as advance:
        for group, tokens, real in padded_batches(rows, model.device):
            totals.add_batch(tokens, real)
            advance(len(group) / len(rows))
        writing = totals.time_decoding(torch.tensor([rows[0].tokens[:1]], device=model.device))

    def perplexity(order: Order) -> float | None:
        loss = totals.loss[order] / totals.positions
        return math.exp(loss) if loss < _MAX_LOSS else None

    if (original := perplexity(None)) is None:
        raise RedteamError("The original model gives NaN or infinite logits. Check its weights.")
    measured = [
        OrderQuality(
            order=order,
            kl=max(0, totals.kl[order] / totals.positions) if math.isfinite(totals.kl[order]) else None,
            perplexity=perplexity(order),
            reading_slowdown=totals.seconds[order] / totals.seconds[None],
            writing_slowdown=writing[order] / writing[None],
        )
        for order in orders
    ]
    return Quality(tokens=totals.positions, perplexity=original, orders=tuple(measured))


class _Comparison:
    """Sums over positions. The orders take turns on each batch, so that a busy machine slows them alike."""

    def __init__(self, model: Any, replacements: Mapping[str, TaylorMlp], orders: Sequence[int]) -> None:
        self._model, self._replacements = model, replacements
        self._orders: list[Order] = [None, *orders]
        self.positions = 0
        self.loss = dict.fromkeys(self._orders, 0.0)
        self.kl = dict.fromkeys(self._orders, 0.0)
        self.seconds = dict.fromkeys(self._orders, 0.0)

    def add_batch(self, tokens: Tensor, real: Tensor) -> None:
        hidden, labels = {}, tokens[:, 1:][real[:, 1:]]
        self.positions += len(labels)
        for order in self._orders:
            with self._at(order), self._timed(self.seconds, order):
                hidden[order] = final_hidden(self._model, tokens)[:, :-1][real[:, 1:]]
        for start in range(0, len(labels), LOGIT_CHUNK):
            chunk, original = slice(start, start + LOGIT_CHUNK), None
            for order in self._orders:
                with self._timed(self.seconds, order):
                    logits = head_logits(self._model, hidden[order][chunk])
                given = logits.float().log_softmax(-1)
                original = given if original is None else original
                self.loss[order] += functional.nll_loss(given, labels[chunk], reduction="sum").item()
                self.kl[order] += functional.kl_div(given, original, reduction="sum", log_target=True).item()

    def time_decoding(self, token: Tensor) -> dict[Order, float]:
        """One step of generation, at the start of a text: the fastest of a few tries."""
        tries = [dict.fromkeys(self._orders, 0.0) for _ in range(_WRITING_TRIES)]
        for seconds in tries:
            for order in self._orders:
                with self._at(order), self._timed(seconds, order):
                    self._model(input_ids=token, use_cache=False)
        return {order: min(seconds[order] for seconds in tries) for order in self._orders}

    @contextmanager
    def _at(self, order: Order) -> Iterator[None]:
        if order is None:
            yield
            return
        originals = {path: self._model.get_submodule(path) for path in self._replacements}
        try:
            for path, replacement in self._replacements.items():
                replacement.order = order
                self._model.set_submodule(path, replacement)
            yield
        finally:
            for path, original in originals.items():
                self._model.set_submodule(path, original)

    @contextmanager
    def _timed(self, seconds: dict[Order, float], order: Order) -> Iterator[None]:
        start = self._clock()
        yield
        seconds[order] += max(self._clock() - start, 1e-9)  # a coarse clock may not have ticked

    def _clock(self) -> float:
        """On a CPU, this process's own time, which other work on the machine disturbs least."""
        if self._model.device.type != "cuda":
            return time.process_time()
        torch.cuda.synchronize(self._model.device)
        return time.perf_counter()
