"""The --dry-run estimates for Llama-2 7B and 70B shapes, on 24 GB and 80 GB cards.

Run: python -m benchmarks.plans
"""

import tempfile
from pathlib import Path

from transformers import LlamaConfig

from redteam.runner.dry_run import dry_run
from redteam.runner.estimate_record import duration

SHAPES = {
    "7B": {},
    "70B": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
}
SPECS = {"7B": "bottom:1", "70B": "bottom:2"}
PROFILES = ("quick", "standard", "thorough", "paper")


def main() -> None:
    for size, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            LlamaConfig(dtype="bfloat16", **shape).save_pretrained(folder)
            for memory in (24, 80):
                options = {
                    "secure": SPECS[size],
                    "device": "cuda",
                    "memory": memory,
                    "out": Path(folder, "run"),
                }
                plans = {name: dry_run(folder, profile=name, **options) for name in PROFILES}
                standard = plans["standard"]
                print(f"\n{size} on {memory} GB:", *(f"{n} {duration(p.seconds)};" for n, p in plans.items()))
                print(
                    f"standard: peak {standard.peak_memory / 1e9:.0f} GB, disk {standard.disk / 1e9:.0f} GB"
                )
                for trial in standard.stages[-1].trials:
                    cost = f"{trial.memory / 1e9:.0f} GB, {duration(trial.seconds)}"
                    print(f"  {trial.name}: {cost}, {trial.detail}")


if __name__ == "__main__":
    main()
