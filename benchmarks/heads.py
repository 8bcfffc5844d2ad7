"""How closely a thief recovers a secured head, against the true weights, at `quick`'s budget.

Run: python -m benchmarks.heads [TRAINING HELD_OUT]

The arguments are folders of token rows. Without them, the queries are random tokens.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch

from redteam.data.tokens import TokenRow, TokenRows
from redteam.hardware import detect
from redteam.plugin.trial import Budget, Input, Trial
from redteam.release.checkpoint import open_checkpoint
from redteam.solving.head import solve_head
from redteam.third_party import quiet_libraries, reuse_freed_memory
from redteam.victim.adapter import VictimAdapter
from redteam.victim.cache import AnswerCache
from redteam.victim.oracle import Oracle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TABLE, HEAD, GAIN = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
BUDGET = Budget(queries=20_000, flops=13.2e12)


class Clamping(VictimAdapter):
    def span_output(self, span, activations):
        return super().span_output(span, activations.clamp(-100, 100))


CASES = [
    ("sap,embeddings", VictimAdapter),
    ("sap", VictimAdapter),
    ("sap-dp", VictimAdapter),
    ("sap,embeddings", Clamping),
    ("sap-dp,embeddings", VictimAdapter),
]


def true_error(solved, weights) -> float:
    """Of the matrix times the norm's gain. For a subspace, it is after the best square matrix."""
    true = weights[TABLE].double() * weights[GAIN].double()
    found = solved.tensors.get(HEAD, weights[TABLE]).double() * solved.tensors[GAIN].double()
    if solved.solution.kind == "subspace":
        found = found @ torch.linalg.solve(found.T @ found, found.T @ true)
    return ((found - true).norm() / true.norm()).item()


def main(scratch: Path, folders: list[Path]) -> None:
    whole, hardware = open_checkpoint(MODEL, "all"), detect()
    if not folders:
        folders = [scratch / "training", scratch / "held-out"]
        torch.manual_seed(0)
        for folder in folders:
            rows = torch.randint(whole.release.architecture.vocabulary, (64, 96)).tolist()
            TokenRows.write(folder, map(TokenRow, rows))
    queries, held_out = (Input(path=folder, digest="") for folder in folders)
    trial = Trial(
        seed=0, budget=BUDGET, precision="full", hardware=hardware, queries=queries, held_out=held_out
    )
    print("| secured | input | kind | true error | recorded error | queries | TFLOP | seconds |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for number, (spec, adapter) in enumerate(CASES):
        checkpoint = whole.repartitioned(spec)
        oracle = Oracle(checkpoint, MODEL, hardware, AnswerCache(scratch / str(number)))
        victim, start = adapter(oracle, checkpoint, BUDGET.queries), time.perf_counter()
        solved = solve_head(victim, trial)
        seconds = time.perf_counter() - start
        print(
            f"| `{spec}` | {'clamped' if adapter is Clamping else 'any'} | {solved.solution.kind} "
            f"| {true_error(solved, checkpoint.weights):.1e} | {solved.solution.error:.1e} "
            f"| {victim.queries_used} | {solved.flops / 1e12:.2f} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    reuse_freed_memory()
    with tempfile.TemporaryDirectory() as temporary, quiet_libraries():
        main(Path(temporary), [Path(argument) for argument in sys.argv[1:]])
