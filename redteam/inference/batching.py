"""Cut rows into batches by token count, pad them, and shrink the batches when memory runs out."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from redteam.data.tokens import TokenRow
from redteam.errors import RedteamError
from redteam.hardware import is_out_of_memory
from redteam.inference.memory import BATCH_TOKENS

Job = TypeVar("Job")
Result = TypeVar("Result")
Run = Callable[[Sequence[Job]], Sequence[Result]]
Cost = Callable[[Sequence[Job], Job], float]
"""The tokens that a job adds to a batch, which may be empty. It is infinite where the job must not join."""

_SMALLEST_BATCH = 16


def batches(
    jobs: Sequence[Job], cost: Cost[Job], max_tokens: int, start: int = 0
) -> Iterator[tuple[list[Job], int]]:
    """The jobs from `start`, in order, in batches of at most `max_tokens` (or one job), with their tokens."""
    while start < len(jobs):
        batch, tokens = [jobs[start]], cost([], jobs[start])
        while (start := start + 1) < len(jobs) and (more := tokens + cost(batch, jobs[start])) <= max_tokens:
            batch.append(jobs[start])
            tokens = more
        yield batch, int(tokens)


def by_length(lengths: Sequence[int], max_tokens: int, packed: bool = False) -> Iterator[list[int]]:
    """Batches of positions in `lengths`, longest first. Padding counts, unless the rows will be `packed`."""

    def cost(batch: Sequence[int], row: int) -> float:
        width = lengths[batch[0] if batch and not packed else row]
        # Starting afresh is cheaper than padding a row to twice its length.
        return width if width <= 2 * lengths[row] + 16 else math.inf

    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    return (batch for batch, _ in batches(order, cost, max_tokens))


def pad_rows(
    rows: Sequence[TokenRow | Sequence[int]], device: torch.device, *, left: bool = False
) -> tuple[Tensor, Tensor]:
    """The rows as one tensor, and where the real tokens are. No token id marks padding, so EOS is kept."""
    ids = [row.tokens if isinstance(row, TokenRow) else row for row in rows]
    real = torch.arange(max(map(len, ids))) < torch.tensor([[len(row)] for row in ids])
    real = real.flip(1) if left else real
    tokens = real.long().masked_scatter(real, torch.tensor([token for row in ids for token in row]))
    return tokens.to(device), real.to(device)


def padded_batches(
    rows: Sequence[TokenRow], device: torch.device
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """For each batch of similar lengths: its positions in `rows`, and what `pad_rows` makes of them."""
    for batch in by_length([len(row.tokens) for row in rows], BATCH_TOKENS):
        yield batch, *pad_rows([rows[index] for index in batch], device)


class Batcher:
    """Runs jobs in batches of `tokens`, which it halves for good whenever one runs out of memory."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def map(
        self,
        run: Run[Job, Result],
        jobs: Sequence[Job],
        shape: Callable[[Job], tuple[int, int]],
        *,
        stretch: int = 1,
        padding: int = 16,
    ) -> Iterator[list[tuple[Job, Result]]]:
        """Yield each batch's results. `shape` gives a job's rows and their length.

        A batch holds up to `stretch` times the token budget, and pads no row by more than `padding`.
        The longest go first, so that a shortage of memory shows at once.
        """

        def cost(batch: Sequence[Job], job: Job) -> float:
            (rows, length), (_, width) = shape(job), shape(batch[0] if batch else job)
            return rows * width if width - length <= padding else math.inf

        waiting = sorted(jobs, key=lambda job: -shape(job)[1])
        if not (yield from self.map_in_order(run, waiting, cost, stretch)):
            raise RedteamError(
                "The model ran out of memory even on the smallest batch. Free some, or use a larger device."
            )

    def map_in_order(
        self, run: Run[Job, Result], jobs: Sequence[Job], cost: Cost[Job], stretch: int = 1
    ) -> Generator[list[tuple[Job, Result]], None, bool]:
        """The same, in the order given. It stops early, and returns False, once no batch can be smaller."""
        start = 0
        while start < len(jobs):
            batch, tokens = next(batches(jobs, cost, stretch * self.tokens, start))
            try:
                results = run(batch)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            else:
                yield list(zip(batch, results, strict=True))
                start += len(batch)
                continue
            # Only here, past the handler, are the tensors that the traceback held let go.
            if (halved := min(self.tokens, tokens) // 2) < _SMALLEST_BATCH:
                return False
            self.tokens = halved
            torch.cuda.empty_cache()
        return True
