"""Write a replica as a folder that plain transformers loads."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from redteam.atomic import atomic_path
from redteam.errors import RedteamError
from redteam.release.config import CONFIG
from redteam.release.shards import write_shards
from redteam.release.taylor.scheme import config_under
from redteam.replicas.stolen import PlainWeights, Stolen

_WARNING = """# A replica: keep it secret

An audit by redteam rebuilt this model from a release's public side. It may be nearly as good as the
original, so guard it as you do the secured weights, and never ship or upload it.
"""


class _Unread(NamedTuple):
    weights: PlainWeights
    name: str

    def read(self) -> Tensor:
        return self.weights[self.name]


def export(stolen: Stolen, out: Path) -> None:
    checkpoint, weights = stolen.checkpoint, stolen.weights
    if out.resolve().is_relative_to(checkpoint.folder.resolve()):
        raise RedteamError(f"{out} is inside the checkpoint, where it could ship. Choose another --out.")
    config = json.loads(config_under(checkpoint.public_folder / CONFIG, None))
    config.pop("torch_dtype", None)
    config["dtype"] = str(weights.dtype).removeprefix("torch.")
    if not weights.architecture.ties:
        config["tie_word_embeddings"] = False
    with atomic_path(out) as partial:
        partial.mkdir(mode=0o700)
        write_shards(partial, {name: _Unread(weights, name) for name in weights})
        for path in checkpoint.descriptive_files:
            shutil.copyfile(path, partial / path.name)
        (partial / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        (partial / "README.md").write_text(_WARNING, encoding="utf-8")
        for path in partial.iterdir():
            path.chmod(0o600)
