"""Replicas on disk, and the one path by which any of them is loaded to be scored."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from redteam.errors import RedteamError
from redteam.inference.loading import load_model
from redteam.inference.memory import inference_bytes, resident_layers
from redteam.plugin.replica_layout import ReplicaLayout
from redteam.plugin.results import Blueprint, Replica
from redteam.plugin.trial import Trial
from redteam.release.architecture import Architecture
from redteam.release.checkpoint import Checkpoint
from redteam.release.shards import StoredTensors, read_header, save_tensors
from redteam.store import storing
from redteam.training.qlora import is_lora
from redteam.training.replica import RandomInit, build_replica, layered, only
from redteam.victim.oracle import Oracle

REPLICA_FILE = "replica.safetensors"


class StoredWeights(StoredTensors):
    """A replica's file."""

    def __init__(self, path: Path) -> None:
        super().__init__(read_header(path))


def save_replica(trial: Trial, tensors: Mapping[str, Tensor], method: str, flops: float = 0) -> Replica:
    """The result of an attack that finds weights without training. Give every secured tensor."""
    # An earlier replica's layers work only with the tables that they were trained on.
    tables = [only(StoredWeights(each.weights), each.blueprint.replaced) for each in trial.earlier.values()]
    save_weights(layered(tensors, *tables), trial.folder / REPLICA_FILE)
    blueprint = Blueprint(replaced=tuple(sorted(layered(*tables))))
    return Replica(weights=trial.folder / REPLICA_FILE, blueprint=blueprint, method=method, flops=flops)


def save_weights(tensors: Mapping[str, Tensor], path: Path) -> None:
    with storing(path) as partial:
        save_tensors({name: tensor.clone() for name, tensor in tensors.items()}, partial)


def replica_weights(
    replica: Replica, checkpoint: Checkpoint, prior: Mapping[str, Tensor] | None = None
) -> tuple[ReplicaLayout, Mapping[str, Tensor]]:
    """Every tensor of a replica, before any is quantised, and its LoRA matrices."""
    release, blueprint = checkpoint.release, replica.blueprint
    saved = StoredWeights(replica.weights)
    twins = (twin for twin in release.architecture.ties if twin in saved)
    layout = ReplicaLayout.of(release, blueprint.replace(replaced=(*blueprint.replaced, *twins)))
    _check(saved, layout, replica.weights)
    fresh = RandomInit(release.architecture, release.partition.tensors, blueprint.seed)
    return layout, layered(saved, prior or {}, fresh, checkpoint.public_weights)


def load_replica(
    replica: Replica, checkpoint: Checkpoint, oracle: Oracle, prior: Mapping[str, Tensor] | None = None
) -> Any:
    """The model to score. Public weights that didn't train are as released, even if 4-bit in training."""
    layout, weights = replica_weights(replica, checkpoint, prior)
    if not layout.adapted:
        return load_beside_victim(oracle, weights, layout.architecture)
    model = build_beside_victim(oracle, layout, weights)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if is_lora(name):
                parameter.copy_(weights[name])
    return model.requires_grad_(False)


def build_beside_victim(oracle: Oracle, layout: ReplicaLayout, weights: Mapping[str, Tensor]) -> Any:
    """A model with 4-bit or LoRA projections, for scoring."""
    frozen, dtype = layout.frozen(), oracle.dtype
    oracle.make_room(frozen.weight_bytes(dtype.itemsize) + inference_bytes(oracle.architecture, dtype, 0))
    return build_replica(frozen, weights, oracle.hardware.torch_device, dtype)


def load_beside_victim(
    oracle: Oracle, weights: Mapping[str, Tensor], architecture: Architecture | None = None
) -> Any:
    """A second unquantised model. The victim makes way, and this one streams what still doesn't fit."""
    architecture, hardware, dtype = architecture or oracle.architecture, oracle.hardware, oracle.dtype
    resident = resident_layers(architecture, dtype, hardware, inference_bytes(architecture, dtype, 0))
    oracle.make_room(inference_bytes(architecture, dtype, resident))
    return load_model(architecture, weights, hardware.torch_device, dtype, resident)


def _check(saved: StoredWeights, layout: ReplicaLayout, path: Path) -> None:
    """A tensor that is missing or misnamed would otherwise be scored as random, and look secure."""
    shapes = layout.architecture.shapes
    if missing := sorted((layout.trained | layout.fixed) - saved.keys()):
        raise RedteamError(f"The replica {path.name} lacks {len(missing)} tensors, such as {missing[0]}.")
    for name, stored in saved.stored.items():
        if not (is_lora(name) and layout.adapted) and shapes.get(name) != stored.shape:
            raise RedteamError(f"The replica's {name}, of shape {stored.shape}, is no tensor of this model.")
        if not stored.read().isfinite().all():
            raise RedteamError(f"The replica's {name} holds NaN or infinite values.")
