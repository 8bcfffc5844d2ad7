"""Put weights into a skeleton: all at once, or a layer at a time where the model doesn't fit."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from redteam.pinning import rereading
from redteam.release.architecture import Architecture

_CHECKSUM_EVERY = 32  # passes of a streamed layer


def load_model(
    architecture: Architecture,
    weights: Mapping[str, Tensor],
    device: torch.device,
    dtype: torch.dtype,
    resident_layers: int | None = None,
    without: Collection[str] = (),
) -> Any:
    """A model for inference. Layers from `resident_layers` up are read from disk each time that they run.

    The tensors in `without` are left empty, for a caller that replaces their modules.
    """
    model = architecture.skeleton(dtype)
    count = architecture.layer_count
    streamed = range(count if resident_layers is None else resident_layers, count)

    def fill(names: Iterable[str]) -> None:
        for name in names:
            if name not in without:
                set_tensor(model, name, weights[name], device)

    fill(name for name in architecture.tensors if architecture.places[name] not in streamed)
    for number in streamed:
        layer = model.get_submodule(architecture.layers_path)[number]
        vars(layer)["forward"] = _streaming(layer, architecture.between(number, number), fill)
    tie_and_move_buffers(model, architecture, device)
    return model


def set_tensor(model: Any, name: str, tensor: Tensor, device: torch.device, trainable: bool = False) -> None:
    """Set one tensor to a copy: in float32 if it trains, and otherwise in the type the skeleton has."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    empty = getattr(module, leaf)
    if not isinstance(empty, nn.Parameter):
        setattr(module, leaf, tensor.to(device, empty.dtype, copy=True))
        return
    precise = trainable or any(part in name for part in model._keep_in_fp32_modules_strict or ())
    value = tensor.to(device, torch.float32 if precise else empty.dtype, copy=True)
    setattr(module, leaf, nn.Parameter(value, requires_grad=trainable))


def tie_and_move_buffers(model: nn.Module, architecture: Architecture, device: torch.device) -> None:
    """Tie the twins and move the buffers. `model.to()` would corrupt packed 4-bit weights."""
    for twin, original in architecture.ties.items():
        path, _, leaf = twin.rpartition(".")
        setattr(model.get_submodule(path), leaf, model.get_parameter(original))
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def _streaming(layer: nn.Module, names: list[str], fill: Callable[[list[str]], None]) -> Callable[..., Any]:
    run = layer.forward
    empty = [(m, key, p) for m in layer.modules() for key, p in m.named_parameters(recurse=False)]
    passes = itertools.count()

    def forward(*args: Any, **kwargs: Any) -> Any:
        try:
            with rereading(next(passes) % _CHECKSUM_EVERY > 0):
                fill(names)
            return run(*args, **kwargs)
        finally:
            for module, key, parameter in empty:
                setattr(module, key, parameter)

    return forward
