"""Calibration: its text, the range of each MLP unit's input on it, and the expansion that follows."""

import heapq
import random
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from redteam import progress
from redteam.data.readers import read_queries
from redteam.data.tokenization import encode, opening_tokens
from redteam.data.tokens import TokenRow
from redteam.errors import RedteamError
from redteam.inference.batching import padded_batches
from redteam.inference.generate import sample
from redteam.inference.memory import generation_tokens
from redteam.release.checkpoint import Checkpoint
from redteam.release.forward import final_hidden
from redteam.release.taylor.mlp import Mlp
from redteam.release.taylor.tensors import Expansion
from redteam.taylor.settings import MIN_TOKENS
from redteam.victim.generated_queries import write_rows

_READ_ROW = 512
_WRITTEN_ROW = 128
_JOINED_ROW = 2048


def read_text(
    path: Path, checkpoint: Checkpoint, tokens: int, seed: int, unlike: Collection[TokenRow] = ()
) -> list[TokenRow]:
    """Up to about `tokens` tokens from all over the file, in rows that are none of `unlike`."""
    draw, taken = random.Random(seed), {tuple(row.tokens) for row in unlike}
    queries = heapq.nsmallest(
        tokens + len(taken), read_queries(path.expanduser()), key=lambda _: draw.random()
    )
    length = min(_READ_ROW, checkpoint.release.architecture.context)
    opening = opening_tokens(checkpoint.tokenizer)
    # Enough documents that no one of them fills the sample, without tokenising the whole file.
    documents = _up_to(encode(queries, checkpoint.tokenizer, tokens), 16 * tokens + length * len(taken))
    rows = [piece for document in documents for piece in _pieces(document, length, opening)]
    draw.shuffle(rows)
    chosen = _up_to((row for row in rows if tuple(row.tokens) not in taken), tokens)
    if (found := sum(len(row.tokens) for row in chosen)) < MIN_TOKENS:
        apart = " that are not calibration text" if taken else ""
        raise RedteamError(f"{path} has {found} tokens{apart}, and at least {MIN_TOKENS} are needed.")
    return chosen


def write_text(model: Any, checkpoint: Checkpoint, tokens: int, seed: int) -> list[TokenRow]:
    """The model's own text. It goes on past the end of a text, since what follows must be calibrated too."""
    architecture = checkpoint.release.architecture
    length = min(_WRITTEN_ROW, architecture.context)
    generate = partial(sample, model, batch_tokens=generation_tokens(architecture, model.dtype), stop=())
    return write_rows(
        generate, checkpoint.tokenizer, architecture, -(-tokens // length), length, seed, as_in_use=True
    )


def with_long_rows(rows: list[TokenRow], context: int) -> list[TokenRow]:
    """Half of `rows` as they are, and the rest end to end in long ones.

    Where positions are added to the embeddings, a unit that is narrow in short rows may not be in long ones.
    """
    half, length = len(rows) // 2, min(_JOINED_ROW, context)
    joined = TokenRow([token for row in rows[half:] for token in row.tokens])
    return [*rows[:half], *_pieces(joined, length, [])]


def _pieces(document: TokenRow, length: int, opening: list[int]) -> Iterator[TokenRow]:
    tokens = list(document.tokens)
    yield TokenRow(tokens[:length])
    step = length - len(opening)
    for start in range(length, len(tokens) - 1, step):
        yield TokenRow(opening + tokens[start : start + step])


def _up_to(rows: Iterable[TokenRow], tokens: int) -> list[TokenRow]:
    chosen = []
    for row in rows:
        chosen.append(row)
        if (tokens := tokens - len(row.tokens)) <= 0:
            break
    return chosen


class Range(NamedTuple):
    """Of z = Vx, which leaves out the bias."""

    low: Tensor
    high: Tensor

    def expand(
        self, mlp: Mlp, weights: Mapping[str, Tensor], count: int, order: int, clamp: bool
    ) -> Expansion:
        """The `count` narrowest units, each about the middle of its range."""
        columns = (self.high - self.low).argsort(stable=True)[:count].sort().values
        low, high = self.low[columns], self.high[columns]
        return Expansion.of(
            mlp, weights, columns, (low + high) / 2, (high - low) / 2 if clamp else None, order
        )


@torch.no_grad()
def calibrate(model: Any, mlps: Collection[Mlp], rows: Sequence[TokenRow]) -> dict[Mlp, Range]:
    ranges: dict[Mlp, Range] = {}

    def note(mlp: Mlp, real: Tensor, module: nn.Linear, _inputs: object, output: Tensor) -> None:
        z = output.reshape(*real.shape, -1)[real].float() - (module.bias if mlp.biased else 0)
        low, high = (bound.cpu() for bound in z[:, : mlp.units].aminmax(dim=0))
        before = ranges.get(mlp, Range(low, high))
        ranges[mlp] = Range(low.minimum(before.low), high.maximum(before.high))

    with progress.task("Calibrating") as advance:
        for group, tokens, real in padded_batches(rows, model.device):
            with ExitStack() as hooks:
                for mlp in mlps:
                    first = model.get_submodule(mlp.first)
                    hooks.enter_context(first.register_forward_hook(partial(note, mlp, real)))
                final_hidden(model, tokens)
            advance(len(group) / len(rows))
    for mlp in mlps:
        if not (ranges[mlp].high - ranges[mlp].low).isfinite().all():
            raise RedteamError(f"{mlp.first} gives NaN or infinite values. Check the model's weights.")
    return ranges
