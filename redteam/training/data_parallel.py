"""One replica on several devices: each takes a share of every batch, and the gradients are summed.

Only the leader runs the attack, the optimiser and the saves. The others are sent its objective once and its
weights at every step, so they hold nothing that could drift or would have to be resumed.
"""

import io
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import broadcast, broadcast_object_list, gather_object, reduce
from torch import Tensor

from redteam.hardware import Hardware
from redteam.inference.batching import batches
from redteam.training.losses import Objective
from redteam.training.replica import TrainableReplica
from redteam.victim.answers import Answers
from redteam.victim.oracle import Oracle

if TYPE_CHECKING:
    from redteam.training.step import Stepper

_BUCKET = 2**24  # numbers sent at once
_current: ContextVar["DataParallel | None"] = ContextVar("data_parallel", default=None)


class _WorkOrder(NamedTuple):
    """The objective and the answers are pickled, and left out once the others have them."""

    objective: bytes | None
    answers: bytes | None
    answers_number: int
    shares: list[list[int]]
    positions: int | None
    was_reset: bool


def current_data_parallel() -> "DataParallel | None":
    return _current.get()


class DataParallel:
    def __init__(self, state: PartialState) -> None:
        self.size: int = state.num_processes
        self._rank: int = state.process_index
        self._objective: Callable[[], Objective | None] = lambda: None
        self._answers: list[Answers] = []
        self._resets = 0

    @contextmanager
    def leading(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def lead(
        self, stepper: "Stepper", answers: Answers, indices: Sequence[int], positions: int | None
    ) -> float:
        """What `stepper.total` would give for the whole batch, its gradients included."""
        objective = None
        if stepper.objective is not self._objective():
            # Held weakly, since scoring the replica needs the room that training it took.
            self._objective = weakref.ref(stepper.objective)
            self._answers, objective = [], _dumps(stepper.objective)
        if is_new := answers not in self._answers:
            self._answers.append(answers)
        shares = split(indices, answers.lengths[list(indices)].tolist(), self.size)
        number = self._answers.index(answers)
        resets = stepper.objective.replica.resets
        was_reset, self._resets = objective is not None or resets != self._resets, resets
        sent = _dumps(answers) if is_new else None
        order = _WorkOrder(objective, sent, number, shares, positions, was_reset)
        broadcast_object_list([order])
        return self._work(stepper, order)

    def follow(self, oracle: Oracle, stepper_for: Callable[[Objective], "Stepper"]) -> None:
        """Serve the leader until this process is ended."""
        stepper = None
        while True:
            (order,) = broadcast_object_list([None])
            if order.objective:
                stepper, self._answers = None, []
                oracle.hardware.free_cached_memory()
                stepper = stepper_for(_loads(order.objective, oracle))
            if order.answers:
                self._answers.append(_loads(order.answers, oracle))
            assert stepper
            self._work(stepper, order)

    def _work(self, stepper: "Stepper", order: _WorkOrder) -> float:
        parameters = stepper.objective.replica.parameters
        _exchange((parameter.data for parameter in parameters.values()), broadcast)
        if order.was_reset:
            _exchange((parameter.data for parameter in stepper.objective.replica.fixed.values()), broadcast)
        loss = stepper.total(self._answers[order.answers_number], order.shares[self._rank], order.positions)
        reached = {name for name, parameter in parameters.items() if parameter.grad is not None}
        losses, used, everywhere = zip(*gather_object([(loss, stepper.used, reached)]), strict=True)
        if order.positions is not None:
            stepper.used, gradients = set().union(*used), []
            for parameter in (parameters[name] for name in sorted(set().union(*everywhere))):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
            _exchange(gradients, lambda bucket: reduce(bucket, "sum"))
        return float(sum(losses))


def split(indices: Sequence[int], lengths: Sequence[int], count: int) -> list[list[int]]:
    """Shares of about equal tokens. Neighbours stay together, since the victim answers them together."""
    middles = np.cumsum(lengths) - np.array(lengths) / 2
    owners = (middles * count / sum(lengths)).astype(int)
    return [[i for i, owner in zip(indices, owners, strict=True) if owner == rank] for rank in range(count)]


def _exchange(tensors: Iterable[Tensor], collective: Callable[[Tensor], Tensor]) -> None:
    """In place. Small tensors travel together, and no copy of them all is made."""
    for bucket, _ in batches(list(tensors), lambda _, tensor: tensor.numel(), _BUCKET):
        joined = collective(torch.cat([tensor.flatten() for tensor in bucket]))
        for tensor, values in zip(bucket, joined.split([each.numel() for each in bucket]), strict=True):
            tensor.copy_(values.view(tensor.shape))


def _dumps(value: object) -> bytes:
    """A receiver puts in its own victim and device, and builds its own replica."""

    class Sender(pickle.Pickler):
        def persistent_id(self, item: object) -> str | None:
            return (
                "oracle" if isinstance(item, Oracle) else "hardware" if isinstance(item, Hardware) else None
            )

        def reducer_override(self, item: object) -> Any:
            return (item.rebuild, ()) if isinstance(item, TrainableReplica) else NotImplemented

    file = io.BytesIO()
    Sender(file).dump(value)
    return file.getvalue()


def _loads(data: bytes, oracle: Oracle) -> Any:
    class Receiver(pickle.Unpickler):
        def persistent_load(self, name: str) -> object:
            return oracle if name == "oracle" else oracle.hardware

    return Receiver(io.BytesIO(data)).load()
