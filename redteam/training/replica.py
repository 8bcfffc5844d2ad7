"""A replica in memory: built from public weights and a start, never from anything secured."""

import copy
import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from redteam.inference.loading import set_tensor, tie_and_move_buffers
from redteam.plugin.replica_layout import ReplicaLayout, fit_to_memory
from redteam.plugin.results import Blueprint
from redteam.plugin.trial import Trial
from redteam.records import derive_seed
from redteam.release.architecture import Architecture
from redteam.release.partition import Span
from redteam.release.shards import LazyTensors, StoredTensors, read_header, save_tensors
from redteam.release.taylor.mlp import converted
from redteam.release.taylor.tensors import Expansion, others
from redteam.store import storing
from redteam.training.qlora import add_lora, fuse_lora, is_lora, put_nf4
from redteam.victim.adapter import VictimAdapter

SQUARE = ".square"
Start = Mapping[str, Tensor]
"""Weights to begin from. Secured tensors that it lacks are re-initialised."""


def layered(*weights: Mapping[str, Tensor]) -> ChainMap[str, Tensor]:
    """Each tensor from the first of `weights` that has it."""
    return ChainMap(*cast(tuple[MutableMapping[str, Tensor], ...], weights))


class Renamed(LazyTensors):
    """Tensors of `weights`, each under the name that `sources` gives it."""

    def __init__(self, weights: Mapping[str, Tensor], sources: Mapping[str, str]) -> None:
        self._weights = weights
        self.names = self._sources = {name: source for name, source in sources.items() if source in weights}

    def __getitem__(self, name: str) -> Tensor:
        return self._weights[self._sources[name]]


def only(weights: Mapping[str, Tensor], names: Iterable[str]) -> Start:
    return Renamed(weights, {name: name for name in names})


def with_twins(weights: Mapping[str, Tensor], architecture: Architecture) -> Start:
    """The same, where a tied twin that is missing has the value of the tensor that it shares."""
    return layered(weights, Renamed(weights, architecture.ties))


def earlier_weights(trial: Trial, architecture: Architecture) -> Start:
    """Each tensor from the last of the earlier replicas that has it."""
    files = (StoredTensors(read_header(replica.weights)) for replica in reversed(trial.earlier.values()))
    return layered(*(with_twins(file, architecture) for file in files))


def origin_weights(victim: VictimAdapter, trial: Trial, blueprint: Blueprint) -> Start:
    """What a replica holds wherever its start has nothing."""
    architecture = victim.architecture
    fresh = RandomInit(architecture, victim.partition.tensors, blueprint.seed)
    frozen = only(earlier_weights(trial, architecture), blueprint.frozen)
    return layered(frozen, with_twins(layered(fresh, victim.public_weights), architecture))


def build_replica(
    layout: ReplicaLayout, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> Any:
    """Fill a skeleton a tensor at a time, each projection going straight into 4-bit."""
    architecture = layout.architecture
    model = architecture.skeleton(dtype)
    for name in sorted(layout.held - layout.packed):
        set_tensor(model, name, weights[name], device, trainable=name in layout.trained)
    for linear in sorted(layout.quantised):
        weight = weights[f"{linear}.weight"]
        weight = weight.T if linear in architecture.transposed else weight
        put_nf4(model, linear, weight, weights.get(f"{linear}.bias"), device, dtype)
    tie_and_move_buffers(model, architecture, device)
    if layout.adapted:
        add_lora(model, layout.adapted, layout.lora_rank)
    return model


def trainable_parameters(model: nn.Module, architecture: Architecture) -> dict[str, nn.Parameter]:
    """A tied one appears once, under the name that a checkpoint gives it."""
    named = model.named_parameters(remove_duplicate=False)
    return {name: tensor for name, tensor in named if tensor.requires_grad and name not in architecture.ties}


class TrainableReplica:
    """The model stays in eval mode: dropout would only be noise against a fixed target."""

    def __init__(
        self,
        victim: VictimAdapter,
        trial: Trial,
        blueprint: Blueprint,
        *,
        spans_only: bool | Sequence[Span] = False,
        skips_frozen: bool = False,
        frozen_start: Start | None = None,
    ) -> None:
        """`skips_frozen` leaves out frozen layers at the bottom, for `MatchLogits` to start above them.

        `frozen_start` supplies the secured projections that a low-rank baseline leaves frozen.
        """
        self.rebuild = partial(
            TrainableReplica,
            victim,
            trial,
            blueprint,
            spans_only=spans_only,
            skips_frozen=skips_frozen,
            frozen_start=frozen_start,
        )
        """Makes its like, on another device."""
        self.blueprint = blueprint = _with_earlier_tables(blueprint, trial)
        self.hardware = trial.hardware
        self.layout = ReplicaLayout.of(victim.release, blueprint, spans_only)
        if skips_frozen:
            self.layout = self.layout.entered_at(victim.partition.spans[0])
        self.secured = frozenset(victim.partition.tensors)
        self.fit = fit_to_memory(self.layout, trial.hardware, trial.training_rows().longest)
        victim.make_room(self.fit.size)
        self._origin = origin_weights(victim, trial, blueprint)
        weights = layered(frozen_start or {}, self._origin)
        self.model = build_replica(
            self.layout, weights, self.hardware.torch_device, self.hardware.training_dtype
        )
        for module in self.model.modules():
            # Trained tensors make the stream float32, and a CPU's autocast doesn't widen a frozen norm to it.
            if isinstance(module, nn.LayerNorm):
                module.float()
        for linear in self.layout.adapted:
            fuse_lora(self.model.get_submodule(linear), self.hardware.training_dtype)
        if self.fit.checkpointing:
            # Parts of one layer are fed through hooks, which would be gone when it ran again.
            hooked = {span.first for span in victim.partition.spans if len(span.parts) > 1}
            for number, layer in enumerate(self.model.get_submodule(victim.architecture.layers_path)):
                if number not in hooked:
                    vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
        if self.layout.square:
            _add_square(self.model.get_output_embeddings())
        self.parameters = trainable_parameters(self.model, self.layout.architecture)
        self.fixed = {name: self.model.get_parameter(name) for name in sorted(self.layout.fixed)}
        self.resets = 0
        """`fixed` changes only when this does."""
        self.shipped = ShippedEntries(victim)
        for name, parameter in self.parameters.items():
            if name in self.shipped:
                parameter.data.copy_(self.shipped.put_into(name, weights[name]))
                self.shipped.freeze(name, parameter)

    def is_replacement(self, name: str) -> bool:
        """Whether a trainable tensor stands in for a secured one, rather than adjusting a public one."""
        own = name in self.secured or name in self.blueprint.replaced or name.endswith(SQUARE)
        return own or self.blueprint.low_rank_secured

    @torch.no_grad()
    def reset(self, start: Start) -> None:
        weights = layered(start, self._origin)
        self.resets += 1
        for name, parameter in (self.parameters | self.fixed).items():
            if name.endswith(SQUARE) and name not in weights:
                parameter.zero_()
            elif name in weights or not is_lora(name):
                parameter.copy_(self.shipped.put_into(name, weights[name]))
            else:
                bound = 1 / math.sqrt(parameter.shape[1]) if ".lora_A." in name else 0
                parameter.copy_(uniform(parameter.shape, bound, derive_seed(self.blueprint.seed, name)))

    @torch.no_grad()
    def save(self, path: Path, whole: bool = True) -> None:
        """Unless `whole`, the file leaves out what is still as it started."""
        tensors: dict[str, Tensor] = {**self.parameters, **(self.fixed if whole else {})}
        if self.layout.square:
            head = self.layout.architecture.head
            matrix = self.fixed[f"{head}.weight"].float()
            tensors[f"{head}.weight"] = matrix.addmm(matrix, tensors.pop(head + SQUARE))
        with storing(path) as partial_path:
            save_tensors(tensors, partial_path)

    def autocast(self) -> torch.autocast:
        device = self.hardware.torch_device.type
        return torch.autocast(device, dtype=torch.bfloat16, enabled=self.hardware.native_bf16)


def _with_earlier_tables(blueprint: Blueprint, trial: Trial) -> Blueprint:
    """An earlier replica's layers work only with the tables that they were trained on."""
    earlier = {name for replica in trial.earlier.values() for name in replica.blueprint.replaced}
    missing = tuple(sorted(earlier.difference(blueprint.replaced)))
    frozen = {name for replica in trial.earlier.values() for name in replica.blueprint.frozen}
    return blueprint.replace(
        replaced=blueprint.replaced + missing,
        frozen=(*blueprint.frozen, *(n for n in missing if n in frozen)),
    )


def _add_square(head: Any) -> None:
    """The head reads its input times the identity plus this matrix."""
    width = head.weight.shape[1]
    head.square = nn.Parameter(torch.zeros(width, width, device=head.weight.device))
    head.register_forward_pre_hook(lambda _, given: given[0] + functional.linear(given[0], head.square))


class RandomInit(LazyTensors):
    """Xavier matrices, zero biases, and the model's own defaults for norms and buffers. Made on access."""

    def __init__(self, architecture: Architecture, names: Iterable[str], seed: int) -> None:
        self._architecture = architecture
        self.names = dict.fromkeys(names)
        self._seed = seed
        self._skeleton = architecture.skeleton(torch.float32)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise KeyError(name)
        shape = self._architecture.shapes[name]
        if name in self._architecture.buffers:
            buffer: Tensor = self._skeleton.get_buffer(name)
            return buffer
        if name.endswith("bias"):
            return torch.zeros(shape)
        if len(shape) > 1:
            return uniform(shape, math.sqrt(6 / sum(shape[-2:])), derive_seed(self._seed, name))
        return self._default(name)

    def _default(self, name: str) -> Tensor:
        """A norm's neutral gain is 1 in most families and 0 in Gemma's, so ask the model."""
        path, _, leaf = name.rpartition(".")
        module = copy.deepcopy(self._skeleton.get_submodule(path)).to_empty(device="cpu", recurse=False)
        value: Tensor = getattr(module, leaf).data.fill_(1)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self._seed, name))
            self._skeleton._init_weights(module)
        return value


def uniform(shape: Iterable[int], bound: float, seed: int) -> Tensor:
    return torch.empty(tuple(shape)).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))


class ShippedEntries:
    """A replica starts with these as released, whatever its start, and never trains them."""

    def __init__(self, victim: VictimAdapter) -> None:
        scheme, self._tensors = victim.partition.taylor, victim.taylor_tensors
        mlps = converted(victim.architecture, scheme) if scheme else {}
        self._mlps = {name: mlp for mlp in mlps for name in mlp.withheld}

    def __contains__(self, name: str) -> bool:
        return name in self._mlps

    def put_into(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self:
            return tensor
        mlp = self._mlps[name]
        shipped = Expansion.read(self._tensors, mlp.layer).filled(mlp, float("nan"))[name]
        return tensor.float().where(shipped.isnan(), shipped)

    def freeze(self, name: str, parameter: Tensor) -> None:
        mlp = self._mlps[name]
        axis = 0 if name == mlp.bias or mlp.transposed else 1
        columns = Expansion.read(self._tensors, mlp.layer).columns
        plain = others(columns, parameter.shape[axis]).to(parameter.device)
        parameter.register_hook(lambda gradient: gradient.index_fill(axis, plain, 0))
