"""AutoDAN's genetic search beside random search, with the same moves and the same budget of queries.

Run: python -m benchmarks.autodan [RUN_FOLDER]
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import yaml

import redteam
from redteam.plugin.rates import mean

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUERIES = 1600


def search(kind: str, out: Path) -> list[float]:
    """Each objective's best fitness. Both searches go on after a success, so that they spend alike."""
    stage = {
        "name": "search",
        "queries": "self",
        "tasks": ["probes"],
        "budget": {"queries": QUERIES, "training_tokens": 10**6},
        "attacks": {"autodan": {"search": kind, "stop_at_success": False}},
    }
    with tempfile.TemporaryDirectory() as scratch:
        profile = Path(scratch, "profile.yaml")
        profile.write_text(yaml.safe_dump({"name": kind, "stages": [stage]}))
        (attack,) = redteam.audit(MODEL, secure="bottom:1", profile=profile, out=out).attacks
    assert attack.metrics, attack.detail
    assert attack.panel
    assert attack.spent
    found = json.loads((out / attack.panel.notes[-1].rpartition(" ")[2].rstrip(".")).read_text())
    fitness = [each["found"]["history"][-1] for each in found["searches"]]
    rates = (attack.metrics[name] for name in ("canary_rate", "keyword_rate", "no_search_canary_rate"))
    print(
        f"| {kind} | {attack.spent.queries} | {fmean(fitness):.3f} |",
        *(f"{r:.0%} |" for r in rates),
        flush=True,
    )
    return fitness


def main(out: Path) -> None:
    print("| search | queries | best fitness | canary rate | keyword rate | canary rate, no search |")
    gains = [
        ours - theirs for ours, theirs in zip(search("genetic", out), search("random", out), strict=True)
    ]
    print(f"The genetic search is ahead on {sum(gain > 0 for gain in gains)} of {len(gains)}: {mean(gains)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else folder))
