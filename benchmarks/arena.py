"""The best attack on a fixed set of partitions of three model families. It writes the table in the docs.

Run: python -m benchmarks.arena [MODEL ...]

An interrupted run resumes. Naming models measures only their rows, and keeps the others as they are.
"""

import json
import re
import sys
from pathlib import Path

from benchmarks.lab import Lab, lab
from redteam.plugin.attack import load_attack

RESULTS, PAGE = Path("reports/arena/results.json"), Path("docs/measurements.md")
ATTACKS = ("skip", "sem")
"""`sem` starts from whatever `linear-solve` can solve."""
STAGE = {
    "self_written": 128,
    "max_tokens": 64,
    "limit": 60,
    "budget": {"queries": 20000, "training_tokens": 4000},
}
SHAPES = ("both ends", "SAP", "every other layer", "all MLPs", "all attention")
PARTITIONS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        "embeddings,bottom:4,top:4,head",
        "sap",
        ",".join(map(str, range(1, 30, 2))),
        "0-29.mlp",
        "0-29.self_attn",
    ),
    # SAP leaves six layers public, which is all that these two have. They get the nearest share: one in six.
    "EleutherAI/pythia-70m": ("embeddings,0,5,head", "1-5,head", "1,3,5", "0-5.mlp", "0-5.attention"),
    "distilbert/distilgpt2": ("embeddings,0,5,head", "1-5", "1,3,5", "0-5.mlp", "0-5.attn"),
}
Row = dict[str, str | float]


def contest(bench: Lab, spec: str) -> Row:
    """The attack with the highest ADR, or among equals the lowest KL."""
    release, rows = bench.trials.checkpoint.repartitioned(spec).release, []
    for name in ATTACKS:
        if not load_attack(name)().inapplicable(release):
            attempt = bench.attack(name, spec)
            rows.append((bench.adr(attempt), bench.scorer.fidelity(attempt.candidate).kl, name))
    adr, kl, name = max(rows, key=lambda row: (row[0], -row[1]))
    secured = release.partition.secured_parameters / release.partition.total_parameters
    return {"spec": spec, "secured": secured, "attack": name, "adr": adr, "kl": kl}


def table(results: dict[str, dict[str, Row]]) -> str:
    lines = ["| model | partition | secured | best attack | ADR | KL |", "|---|---|--:|---|--:|--:|"]
    for model in PARTITIONS:
        for shape, row in results.get(model, {}).items():
            figures = f"{row['secured']:.0%} | `{row['attack']}` | {row['adr']:.1f} | {row['kl']:.2f}"
            lines.append(f"| {model.partition('/')[2]} | {shape} | {figures} |")
    return "\n".join(lines) + "\n"


def record(model: str, shape: str, row: Row) -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results.setdefault(model, {})[shape] = row
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    PAGE.write_text(re.sub(r"(?m)^\| model \| partition \|.*\n(?:\|.*\n)*", table(results), PAGE.read_text()))


def main(models: list[str]) -> None:
    if unknown := set(models) - PARTITIONS.keys():
        sys.exit(f"The arena has no {unknown.pop()}. It has {', '.join(PARTITIONS)}.")
    for model in models or PARTITIONS:
        with lab(model, **STAGE) as bench:
            for shape, spec in zip(SHAPES, PARTITIONS[model], strict=True):
                record(model, shape, row := contest(bench, spec))
                print(model, shape, row, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
