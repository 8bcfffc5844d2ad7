"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

_DD, _AUDITS = "Distillation difficulty (DD)", "Audits"

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a Hugging Face folder or a partitioned folder.")
]
Queries = Annotated[
    str | None,
    Option(metavar="FILE|MIX", help="A query file, or 51k to 500k; the model writes its own if unset."),
]
DataDir = Annotated[Path | None, Option(metavar="DIR", help="Read data here, never from the network.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda or cuda:N; cuda if there is one.")]
Memory = Annotated[float | None, Option(metavar="GB", help="The device memory to stay within.")]
Seed = Annotated[int | None, Option(metavar="N", help="For queries, probes and replicas; 0 if unset.")]

Executor = Annotated[str | None, Option(metavar="local|ray", help="Where trials run; local if unset.")]
AnswerCache = Annotated[
    float | None,
    Option(metavar="GB", help="Disk for the victim's answers; a quarter of what is free if unset."),
]

AllowPickle = Annotated[bool, Option("--allow-pickle", help="Read pytorch_model.bin, as tensors only.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run the checkpoint's own Python code.")]
PreviousRelease = Annotated[
    Path | None, Option(metavar="DIR", help="An earlier release, to scan for what is now secured.")
]
Input = Annotated[
    list[str] | None, Option(metavar="NAME=PATH", help="A plug-in's own file or folder. Repeat it for each.")
]

Samples = Annotated[int | None, Option(metavar="N", help="Rows; 16 if unset.", rich_help_panel=_DD)]
MaxTokens = Annotated[
    int | None,
    Option(metavar="N", help="A row's length; 64 if unset, or 128 with --queries.", rich_help_panel=_DD),
]
Epsilon = Annotated[
    float | None, Option(metavar="E", help="SOLID's tolerance; 0.05 if unset.", rich_help_panel=_DD)
]


def _for_audits(metavar: str, text: str) -> object:
    return Option(metavar=metavar, help=text, rich_help_panel=_AUDITS)


RunDir = Annotated[Path | None, _for_audits("DIR", "The audits' shared run folder; OUT/run if unset.")]
Profile = Annotated[str | None, _for_audits("NAME|FILE", "quick, if unset; standard, thorough, paper.")]
Policy = Annotated[Path | None, _for_audits("FILE", "A YAML file of limits.")]
MaxDeltaAdr = Annotated[float | None, _for_audits("N", "The limit, in points; 5 if unset.")]
Attacks = Annotated[str | None, _for_audits("a,b", "Run only these. Leaving any out rules out PASS.")]
Tasks = Annotated[str | None, _for_audits("a,b", "lm-eval tasks, or files that define them.")]
Limit = Annotated[int | None, _for_audits("N", "Items for each benchmark.")]
Precision = Annotated[
    str | None, _for_audits("4bit|bf16|full", "Of a replica's public parts; 4bit if unset.")
]
TimeLimit = Annotated[str | None, _for_audits("90s|30m|8h", "For all of them. Stop then, ready to resume.")]
Prior = Annotated[str | None, _for_audits("MODEL", "A public base model or sibling.")]
AllowCodeExec = Annotated[
    bool, Option("--allow-code-exec", help="Run model-written code.", rich_help_panel=_AUDITS)
]


def given(arguments: dict[str, object]) -> dict[str, object]:
    """A command's flags that were set, as the library's options."""
    unset = {name for name, value in arguments.items() if value is None or value is False or value == []}
    others = {"model", "as_json", "allow_pickle", "trust_remote_code", *unset}
    return {name: value for name, value in arguments.items() if name not in others}
