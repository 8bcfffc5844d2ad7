"""The named inputs that attacks take from the user: files, and public models."""

from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from redteam.errors import RedteamError, first_line
from redteam.pinning import files_in
from redteam.plugin.trial import Input
from redteam.records import digest, file_digest
from redteam.release.checkpoint import Checkpoint, open_checkpoint, pin_model
from redteam.release.config import check_config
from redteam.release.hub import is_descriptive, locate
from redteam.release.shards import read_shards
from redteam.runner.setup import Setup

PARAPHRASER = "google-t5/t5-base"


def model_input(model: Checkpoint) -> Input:
    return Input(path=model.folder, digest=model.identify().model_digest)


def open_inputs(setup: Setup, prior: Checkpoint | None) -> dict[str, Input]:
    """Models are fetched and checked here, so that a wrong name is an error before any work."""
    options = setup.options
    inputs = {name: _file_input(path) for name, path in options.files.items()}
    if prior:
        inputs["prior"] = model_input(prior)
    wanted = setup.wanted_inputs
    if "reference" in wanted and (options.reference or prior):
        reference = open_checkpoint(options.reference, "all") if options.reference else prior
        assert reference
        reference.require_tokenizer()
        inputs["reference"] = inputs["prior"] if reference is prior else model_input(reference)
    if "paraphraser" in wanted and (options.paraphraser or "reference" in inputs):
        inputs["paraphraser"] = _paraphraser(setup)
    return inputs


def _file_input(path: Path) -> Input:
    if path.is_file():
        return Input(path=path, digest=file_digest(path))
    files = {file.relative_to(path).as_posix(): file_digest(file) for file in files_in(path)}
    return Input(path=path, digest=digest(files))


def _paraphraser(setup: Setup) -> Input:

    if setup.options.data_dir and not setup.options.paraphraser:
        raise RedteamError(
            f"SPV-MIA needs a T5 model, and with --data-dir none is fetched. Give --paraphraser a copy of "
            f"{PARAPHRASER}."
        )
    folder: Path = locate(setup.options.paraphraser or PARAPHRASER)
    pin_model(folder)
    check_paraphraser(folder)
    files = [path for path in folder.iterdir() if is_descriptive(path.name) or path.suffix == ".safetensors"]
    return Input(path=folder, digest=digest({path.name: file_digest(path) for path in files}))


def check_paraphraser(folder: Path) -> None:
    check_config(folder)
    try:
        config, tokenizer = (
            kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
            for kind in (AutoConfig, AutoTokenizer)
        )
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise RedteamError(f"The paraphraser {folder} can't be read: {first_line(error)}") from error
    if not config.is_encoder_decoder or "<extra_id_99>" not in tokenizer.get_vocab():
        raise RedteamError(f"The paraphraser {folder} is no T5 model. Use one such as google-t5/t5-base.")
    if all(stored.pickled for stored in read_shards(folder).values()):
        raise RedteamError(f"The paraphraser {folder} has no safetensors weights.")
