"""The MLPs of an architecture that can be converted, and the partition that converting them makes."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import nn

from redteam.errors import RedteamError
from redteam.release.architecture import Architecture
from redteam.release.partition import Partition, Span, resolve
from redteam.release.spec import Selection
from redteam.release.taylor.scheme import SCHEME, TaylorScheme
from redteam.release.taylor.series import Activation, recognise


class Mlp(NamedTuple):
    """down(f(first(x)) × up(x)), with each module by its full name."""

    layer: int
    path: str
    first: str
    up: str | None
    down: str
    function: str
    activation: Activation
    units: int
    fused: bool
    """`first` gives the gate's units and then the up projection's, as Phi-3's does."""
    biased: bool
    transposed: bool
    """The matrices are stored as [inputs, outputs]."""

    @property
    def weight(self) -> str:
        return f"{self.down}.weight"

    @property
    def bias(self) -> str:
        return f"{self.first}.bias"

    @property
    def withheld(self) -> list[str]:
        """The tensors of which the converted units' entries don't ship."""
        return [self.weight, self.bias] if self.biased else [self.weight]


@lru_cache(maxsize=4)
def find_mlps(architecture: Architecture) -> dict[int, Mlp]:
    """By layer. A layer that has none is left out."""
    model, found = architecture.skeleton(torch.float32), {}
    for number, layer in enumerate(model.get_submodule(architecture.layers_path)):
        modules = layer.named_modules(prefix=architecture.layer_prefix(number).removesuffix("."))
        if mlp := next(filter(None, (_as_mlp(architecture, number, *named) for named in modules)), None):
            found[number] = mlp
    return found


def mlp_of(architecture: Architecture, layer: int) -> Mlp:
    if mlp := find_mlps(architecture).get(layer):
        return mlp
    raise RedteamError(
        f"Layer {layer} of this '{architecture.config.model_type}' model has no MLP that TaylorMLP can "
        "convert: a dense one with GELU or SiLU, in a module of its own."
    )


def converted(architecture: Architecture, scheme: TaylorScheme) -> dict[Mlp, int]:
    """Each converted MLP, and how many of its columns are."""
    counts = {mlp_of(architecture, n): count for n, count in zip(scheme.layers, scheme.columns, strict=True)}
    require_columns(counts)
    return counts


def require_columns(counts: Mapping[Mlp, int]) -> None:
    for mlp, count in counts.items():
        if count > mlp.units:
            raise RedteamError(f"{mlp.path} has {mlp.units:,} columns, so {count:,} can't be converted.")


def taylor_partition(architecture: Architecture, scheme: TaylorScheme) -> Partition:
    """The withheld tensors are secured. A customer sees each MLP's output, and nothing inside it."""
    counts = converted(architecture, scheme)

    def inside(mlp: Mlp, name: str) -> str:
        return name.removeprefix(architecture.layer_prefix(mlp.layer))

    parts = sorted((mlp.layer, inside(mlp, name)) for mlp in counts for name in mlp.withheld)
    return resolve(architecture, SCHEME, Selection(parts=tuple(parts), taylor_digest=scheme.digest)).replace(
        spans=[Span(first=mlp.layer, last=mlp.layer, parts=(inside(mlp, mlp.path),)) for mlp in counts],
        secured_parameters=sum(k * (architecture.stream_width + mlp.biased) for mlp, k in counts.items()),
        taylor=scheme,
    )


def _as_mlp(architecture: Architecture, layer: int, path: str, module: nn.Module) -> Mlp | None:
    children = {f"{path}.{name}": child for name, child in module.named_children()}
    linears = [name for name in children if name in architecture.linears]
    others = [name for name in children if name not in linears and not isinstance(children[name], nn.Dropout)]
    if len(linears) not in (2, 3) or len(others) != 1 or list(children[others[0]].parameters()):
        return None
    down = next((name for name in linears if f"{name}.weight" in architecture.residual_outputs), None)
    try:
        activation = recognise(children[others[0]])
    except (TypeError, RuntimeError):  # it is no function of one tensor: a rotary embedding, say
        return None
    if down is None or activation is None:
        return None
    # Some families define the up projection before the gate.
    inputs = sorted((n for n in linears if n != down), key=lambda n: "gate" not in n.removeprefix(path))
    first, up = inputs[0], next(iter(inputs[1:]), None)
    transposed = down in architecture.transposed
    units = architecture.shapes[f"{down}.weight"][not transposed]
    given = architecture.shapes[f"{first}.weight"][transposed]
    fused = up is None and given == 2 * units
    if given != units and not fused:
        return None
    biased = f"{first}.bias" in architecture.shapes
    return Mlp(layer, path, first, up, down, others[0], activation, units, fused, biased, transposed)
