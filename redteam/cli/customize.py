"""`redteam customize`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from redteam.cli import flags
from redteam.cli.checkpoints import CheckpointArgument, JsonOption, SecureOption
from redteam.cli.output import show, show_json, show_result, working
from redteam.customize.options import DEFAULT_OUT, RESULT, Options


def customize(
    checkpoint: CheckpointArgument,
    secure: SecureOption = None,
    domain: Annotated[
        str | None, Option(metavar="NAME|FILE", help="code, math, medical, finance, law, alignment.")
    ] = None,
    train: Annotated[
        Path | None, Option(metavar="FILE", help="Your own rows, or preference pairs, to tune on.")
    ] = None,
    tasks: Annotated[
        str | None, Option(metavar="a,b", help="lm-eval tasks, or files that define them.")
    ] = None,
    test: Annotated[
        Path | None, Option(metavar="FILE", help="Preference pairs to score; else a tenth is held out.")
    ] = None,
    template: Annotated[
        str | None, Option(metavar="plain|chat", help="How rows are written: plain, and chat for pairs.")
    ] = None,
    method: Annotated[str, Option(metavar="lora|qlora|full", help="How the weights are tuned.")] = "lora",
    rank: Annotated[int | None, Option(metavar="N", help="Of the adapters: 32, and 96 for qlora.")] = None,
    lora_alpha: Annotated[float | None, Option(metavar="N", help="Twice the rank, and 16 for qlora.")] = None,
    epochs: Annotated[float, Option(metavar="N", help="Passes over the rows.")] = 3,
    learning_rate: Annotated[
        float | None, Option(metavar="N", help="2e-4, and 2e-5 for full; less for pairs.")
    ] = None,
    batch_size: Annotated[int, Option(metavar="N", help="Rows a step.")] = 16,
    max_tokens: Annotated[int, Option(metavar="N", help="Rows are cut to this length.")] = 1024,
    rows: Annotated[int | None, Option(metavar="N", help="Tune on a seeded sample of this size.")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Items for each task.")] = None,
    data_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Read data here, never from the network.")
    ] = None,
    device: Annotated[str | None, Option(metavar="D", help="cpu or cuda; cuda if there is one.")] = None,
    memory: Annotated[float | None, Option(metavar="GB", help="The device memory to plan within.")] = None,
    seed: Annotated[int, Option(metavar="N", help="For the sample, the adapters and the order.")] = 0,
    allow_code_exec: Annotated[bool, Option("--allow-code-exec", help="Run model-written code.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="Reuse it to share work between SPECs.")] = DEFAULT_OUT,
    save: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder for the tuned public parts.")
    ] = None,
    as_json: JsonOption = False,
    allow_pickle: flags.AllowPickle = False,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Measure what securing costs a customer who fine-tunes the public parts."""
    options = {name: value for name, value in locals().items() if name in Options.model_fields}
    Options.checked("Options", **options)  # before the slow imports
    with working(allow_pickle, trust_remote_code) as observer:
        from redteam.customize.compare import customize as compare

        result = compare(checkpoint, observer=observer, **options)
    if as_json:
        show_json(result)
        return
    from redteam.render.terminal.customization import customization_report

    show("")
    show_result(result, customization_report)
    show(f"\nResult: {out / RESULT}")
    if save:
        show(f"Tuned public parts: {save}")
