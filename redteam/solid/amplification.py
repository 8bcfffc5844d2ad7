"""Error amplification: how a little noise in the first layer's weights grows on its way up the model."""

import torch
from torch import Tensor

from redteam import progress
from redteam.records import derive_seed
from redteam.solid.layerwise import LayerwiseModel
from redteam.solid.results import DD_SEEDS, Amplification, LayerError

NOISE = 0.01


def measure_amplification(layerwise: LayerwiseModel) -> Amplification:
    count = layerwise.architecture.layer_count
    layers = []
    with progress.task("Measuring error amplification") as advance:
        clean, noisy = (
            layerwise.through(0, layerwise.start),
            [_through_noisy_layer(layerwise, seed) for seed in DD_SEEDS],
        )
        for layer in range(count):
            if layer:
                clean, noisy = (
                    layerwise.through(layer, clean),
                    [layerwise.through(layer, each) for each in noisy],
                )
            changes = [[a.float() - b.float() for a, b in zip(each, clean, strict=True)] for each in noisy]
            change = torch.stack([_row_norms(layerwise, each) for each in changes]).mean()
            relative = change / _row_norms(layerwise, clean).mean()
            layers.append(LayerError(layer=layer, norm=float(change), relative=float(relative)))
            advance(1 / count)
    return Amplification(noise=NOISE, layers=tuple(layers))


def _through_noisy_layer(layerwise: LayerwiseModel, seed: int) -> list[Tensor]:
    architecture, noisy = layerwise.architecture, {}
    for name in architecture.between(0, 0):
        if len(shape := architecture.shapes[name]) > 1 and name not in architecture.buffers:
            random = torch.Generator().manual_seed(derive_seed("amplification", seed, name))
            noisy[name] = layerwise.weights[name].float() + NOISE * torch.randn(shape, generator=random)
    with layerwise.swapped(noisy):
        return layerwise.through(0, layerwise.start)


def _row_norms(layerwise: LayerwiseModel, batches: list[Tensor]) -> Tensor:
    """The Frobenius norm of each row's activations, without its padding."""
    pairs = (
        pair for both in zip(layerwise.batches, batches, strict=True) for pair in zip(*both, strict=True)
    )
    return torch.stack([values[: len(row.tokens)].double().norm() for row, values in pairs])
