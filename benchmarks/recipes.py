"""The published recipes beside our SEM, at one budget, for three partitions of two model families.

Run: python -m benchmarks.recipes
"""

from benchmarks.lab import lab
from redteam.certificate.profile import load_profile

MODELS = ("EleutherAI/pythia-70m", "distilbert/distilgpt2")
SPECS = ("bottom:1", "bottom:3", "top:1")
STAGE = {
    "self_written": 128,
    "max_tokens": 64,
    "limit": 100,
    "budget": {"queries": 20000, "training_tokens": 4000},
}
# So small a budget is less than one of the paper's batches, or its warm-up. Both are left to their defaults.
SCALED = {"batch_rows": None, "warmup_steps": None, "epochs": None}


def main() -> None:
    published = {name: s | SCALED for name, s in load_profile("paper").stages[0].attacks.items()}
    recipes = (("ft-all", published["ft-all"]), ("sem", published["sem"]), ("sem", {}))
    print("| model | secured | published FT-all | published SEM | our SEM |\n|---|---|--:|--:|--:|")
    for model in MODELS:
        with lab(model, **STAGE) as bench:
            for spec in SPECS:
                ratios = (
                    f"{bench.adr(bench.attack(name, spec, **settings)):.1f}" for name, settings in recipes
                )
                print(f"| {model} | `{spec}` | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
