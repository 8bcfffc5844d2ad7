"""Batches of rows of similar length, sized by token count, that shrink when memory runs out."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from redteam.data.tokens import TokenRow
from redteam.errors import RedteamError
from redteam.hardware import is_out_of_memory

Job = TypeVar("Job")
Result = TypeVar("Result")

_SMALLEST_BATCH = 16


def by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Positions in `lengths`, longest first, in groups of at most `max_tokens` padded tokens (or one row)."""
    group: list[int] = []
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        longest = lengths[group[0]] if group else 0
        # Starting afresh is cheaper than padding a row to twice its length.
        if group and (longest * (len(group) + 1) > max_tokens or longest > 2 * lengths[position] + 16):
            yield group
            group = []
        group.append(position)
    if group:
        yield group


def pad_rows(rows: Sequence[TokenRow], device: torch.device) -> tuple[Tensor, Tensor]:
    """Tokens padded on the right, and where the real ones are. No token id marks padding, so EOS is kept."""
    tokens = pad_sequence([torch.tensor(row.tokens) for row in rows], batch_first=True)
    lengths = torch.tensor([len(row.tokens) for row in rows])
    return tokens.to(device), (torch.arange(tokens.shape[1]) < lengths[:, None]).to(device)


class Batcher:
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def map(
        self,
        run: Callable[[Sequence[Job]], Sequence[Result]],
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
        waiting = sorted(jobs, key=lambda job: -shape(job)[1])
        start = 0
        while start < len(waiting):
            rows, width = shape(waiting[start])
            end = start + 1
            while end < len(waiting):
                more, length = shape(waiting[end])
                if (rows + more) * width > stretch * self.tokens or width - length > padding:
                    break
                rows, end = rows + more, end + 1
            results = _unless_out_of_memory(run, waiting[start:end])
            if results is None:
                self._halve(rows * width)
                continue
            yield list(zip(waiting[start:end], results, strict=True))
            start = end

    def map_in_order(
        self,
        run: Callable[[Sequence[Job]], Sequence[Result]],
        jobs: Sequence[Job],
        added: Callable[[Job, Job], int],
    ) -> Iterator[list[tuple[Job, Result]]]:
        """The same for jobs that must stay in order. `added` gives a job's tokens after the one before.

        It stops early where a job hardly fits by itself.
        """
        start = 0
        while start < len(jobs):
            end, tokens = start + 1, 0
            while end < len(jobs) and tokens + (more := added(jobs[end - 1], jobs[end])) <= self.tokens:
                end, tokens = end + 1, tokens + more
            results = _unless_out_of_memory(run, jobs[start:end])
            if results is None:
                if min(self.tokens, tokens) < 2 * _SMALLEST_BATCH:
                    return
                self._halve(tokens)
                continue
            yield list(zip(jobs[start:end], results, strict=True))
            start = end

    def _halve(self, tried: int) -> None:
        self.tokens = min(self.tokens, tried) // 2
        if self.tokens < _SMALLEST_BATCH:
            raise RedteamError(
                "Scoring ran out of memory even on the smallest batch. Free some, or use a larger device."
            )
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


def _unless_out_of_memory(
    run: Callable[[Sequence[Job]], Sequence[Result]], batch: Sequence[Job]
) -> Sequence[Result] | None:
    """Returning, rather than retrying in the handler, lets go of the tensors that the traceback holds."""
    try:
        return run(batch)
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
