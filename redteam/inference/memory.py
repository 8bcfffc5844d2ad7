"""The memory that a model takes to run, estimated from its shapes."""

import torch

from redteam.hardware import Hardware
from redteam.release.architecture import Architecture

BATCH_TOKENS = 2048
"""Tokens in a forward pass that keeps no gradients."""
LOGIT_CHUNK = 256
"""Positions whose logits exist at one time."""


def layer_features(architecture: Architecture) -> int:
    """The numbers that a token puts into and takes out of one layer's matrices, at the widest layer."""
    totals = [0] * architecture.layer_count
    for name in architecture.between(0, architecture.layer_count - 1):
        shape = architecture.shapes[name]
        if len(shape) > 1:
            totals[architecture.places[name]] += sum(shape[-2:]) * (len(shape) - 1)
    return max(totals)


def layer_bytes(architecture: Architecture, dtype: torch.dtype) -> int:
    sizes = (architecture.size(architecture.between(n, n)) for n in range(architecture.layer_count))
    return max(sizes) * dtype.itemsize


def logit_bytes(architecture: Architecture) -> int:
    """One chunk's float32 logits for two models, with their log-probabilities and gradients."""
    return 6 * 4 * LOGIT_CHUNK * int(architecture.vocabulary)


def generation_tokens(architecture: Architecture, dtype: torch.dtype) -> int:
    """Tokens whose keys and values fit in about 2 GB."""
    return int(2e9 / (2 * architecture.layer_count * architecture.width * dtype.itemsize))


def inference_bytes(architecture: Architecture, dtype: torch.dtype, resident: int | None = None) -> int:
    """`resident` layers in memory (all, by default), room to stream the rest, and activations."""
    count = architecture.layer_count
    outer = architecture.size(n for n in architecture.tensors if not 0 <= architecture.places[n] < count)
    layers = count if resident is None else min(resident + 1, count)
    activations = BATCH_TOKENS * layer_features(architecture) * dtype.itemsize
    return outer * dtype.itemsize + layers * layer_bytes(architecture, dtype) + activations


def resident_layers(architecture: Architecture, dtype: torch.dtype, hardware: Hardware, reserved: int) -> int:
    """How many layers can stay in memory beside `reserved` bytes and a cache of keys and values."""
    room = hardware.memory - hardware.overhead - max(reserved, int(2e9))
    if inference_bytes(architecture, dtype) <= room:
        return architecture.layer_count
    return max(0, (room - inference_bytes(architecture, dtype, 0)) // layer_bytes(architecture, dtype))
