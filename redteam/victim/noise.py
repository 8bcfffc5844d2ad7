"""The Laplace noise that a release such as SAP-DP adds to every logit that leaves its secured side."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from redteam.records import derive_seed

_STRETCH = 16  # positions drawn together, so that a position's noise doesn't depend on how it is read


class Noise(NamedTuple):
    """`seed` must be one that the attacker can't work out, or it could subtract the noise."""

    scale: float
    seed: int

    def key(self, query: int) -> tuple[float, int, int] | None:
        """What an answer depends on beside its question."""
        return (self.scale, self.seed, query) if self.scale else None

    def added(self, chunks: Iterable[Tensor], rows: Iterable[tuple[int, range]]) -> Iterator[Tensor]:
        """Noisy logits of rows laid end to end. `rows` gives each one's query number and positions."""
        if not self.scale:
            yield from chunks
            return
        stretches = (
            (derive_seed(self.seed, query, start), slice(max(0, at.start - start), at.stop - start))
            for query, at in rows
            for start in range(at.start - at.start % _STRETCH, at.stop, _STRETCH)
            if at
        )
        drawn: list[Tensor] = []
        for chunk in chunks:
            while sum(map(len, drawn)) < len(chunk):
                seed, positions = next(stretches)
                random = torch.Generator(chunk.device).manual_seed(seed)
                drawn.append(self._draw((_STRETCH, chunk.shape[1]), random)[positions])
            noise = torch.cat(drawn)
            drawn = [noise[len(chunk) :]]
            yield chunk + noise[: len(chunk)]

    def on(self, model: nn.Module, query: int, device: torch.device) -> AbstractContextManager[object]:
        """Make all of the model's logits noisy, until the context ends. It is for answers read only once."""
        random = torch.Generator(device).manual_seed(derive_seed(self.seed, query))

        def hook(_model: object, _inputs: object, output: Any) -> None:
            output.logits = output.logits.float() + self._draw(output.logits.shape, random)

        return model.register_forward_hook(hook) if self.scale else nullcontext()

    def _draw(self, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
        uniform = torch.empty(shape, device=random.device).uniform_(-1, 1, generator=random)
        size = uniform.abs().clamp_(max=1 - 2**-24).neg_().log1p_()
        return size.copysign_(uniform).mul_(self.scale)
