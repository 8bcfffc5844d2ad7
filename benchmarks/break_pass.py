"""Try to break the README's PASS: `sem` with other settings, another seed, and four times the budget.

Run: python -m benchmarks.break_pass
"""

from benchmarks.lab import lab

MODEL, SPEC = "EleutherAI/pythia-70m", "embeddings,bottom:4,head"
QUERIES, TOKENS = 20000, 16384
TRIES: dict[int, list[dict[str, object]]] = {
    1: [{"seed": 1}, {"depth": 1}, {"depth": "all"}, {"swapped": 0.15}],
    4: [{}],
}
"""Settings, by the multiple of `quick`'s budget."""


def main() -> None:
    for factor, tries in TRIES.items():
        with lab(MODEL, budget={"queries": QUERIES, "training_tokens": factor * TOKENS}) as bench:
            for settings in tries:
                attempt = bench.attack("sem", SPEC, **settings)
                kl = bench.scorer.fidelity(attempt.candidate).kl
                print(f"{factor} x {settings}: ADR {bench.adr(attempt):.1f}, KL {kl:.2f}", flush=True)


if __name__ == "__main__":
    main()
