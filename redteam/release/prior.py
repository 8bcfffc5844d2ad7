"""A prior: a public base model or sibling whose layers a thief could start from."""

import re
from contextlib import suppress
from pathlib import Path

from redteam.data.decoding import open_text
from redteam.errors import RedteamError
from redteam.release.architecture import Architecture
from redteam.release.checkpoint import Checkpoint, open_checkpoint


def open_prior(model: str | Path, architecture: Architecture) -> Checkpoint:
    prior = open_checkpoint(model, "all")
    theirs = prior.release.architecture
    for name in architecture.tensors:
        if name not in prior.weights or theirs.shapes[name] != architecture.shapes[name]:
            found = f"the shape {theirs.shapes[name]}" if name in prior.weights else "no such tensor"
            raise RedteamError(
                f"The prior {model} does not fit the victim: {name} is {architecture.shapes[name]}, "
                f"and the prior has {found}."
            )
    return prior


def declared_base_model(folder: Path) -> str | None:
    """The base model that the model card's front matter names."""
    text = ""
    with suppress(RedteamError), open_text(folder / "README.md") as card:
        text = card.read()
    front_matter = text[3:].partition("\n---")[0] if text.startswith("---") else ""
    match = re.search(r"""^base_model:\s*(?:-\s*|\[\s*)?["']?([\w.-]+/[\w.-]+)""", front_matter, re.MULTILINE)
    return match[1] if match else None
