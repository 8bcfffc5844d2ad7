"""Weights that torch.save wrote. They are read only with --allow-pickle, and then only as tensors."""

from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from redteam.errors import RedteamError
from redteam.pinning import stamp

SINGLE_PICKLE = "pytorch_model.bin"
PICKLE_INDEX = "pytorch_model.bin.index.json"
PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.float64: "F64"}
"""As safetensors names them, so that a model has one digest in either format."""


def unpickled(path: Path) -> dict[str, Tensor]:
    """Views of the mapped file."""
    return _load(path, stamp(path))


@lru_cache(maxsize=1)
def _load(path: Path, _stamp: object) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # an unpickler can fail in any way; torch's own advice here is to run the pickle
        raise RedteamError(
            f"{path} is damaged, holds more than tensors, or predates torch 1.6. Convert it to safetensors."
        ) from None
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and type(tensor) in (Tensor, torch.nn.Parameter)
        for name, tensor in tensors.items()
    ):
        raise RedteamError(f"{path} is not a mapping of names to tensors.")
    # A stride of 0 lets a few bytes pose as a tensor of any size.
    if any(t.layout != torch.strided or t.nbytes > t.untyped_storage().nbytes() for t in tensors.values()):
        raise RedteamError(f"{path} has a tensor that is larger than the bytes stored for it.")
    return {name: tensor.detach() for name, tensor in tensors.items()}
