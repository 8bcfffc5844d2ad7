"""TaylorMLP at its defaults: perplexity on WikiText-2, and how closely inversion recovers the weights.

Run: python -m benchmarks.taylor MODEL DATA_DIR OUT
"""

import json
import math
import sys
import tempfile
import time
from pathlib import Path

import torch
from redteam.attacks.taylor_inversion import invert

from redteam.cli.output import show, working
from redteam.inference.loading import load_model
from redteam.release.checkpoint import open_checkpoint
from redteam.release.taylor.mlp import converted
from redteam.release.taylor.tensors import Expansion
from redteam.render.terminal.checkpoint import conversion_report
from redteam.taylor.convert import convert
from redteam.taylor.model import load_release
from redteam.taylor.settings import Settings

ROW_TOKENS = 512
PAGE_STEP = 4


@torch.no_grad()
def perplexity(model, rows: list[torch.Tensor]) -> float:
    losses = [model(row, labels=row, use_cache=False).loss.item() * (row.numel() - 1) for row in rows]
    return math.exp(sum(losses) / sum(row.numel() - 1 for row in rows))


def compare_perplexity(out: Path, pages: list[str]) -> None:
    checkpoint, (release, tokenizer) = open_checkpoint(out), load_release(out / "public", "cpu")
    rows = [torch.tensor([tokenizer(page, verbose=False)["input_ids"][:ROW_TOKENS]]) for page in pages]
    model = load_model(checkpoint.release.architecture, checkpoint.weights, release.device, release.dtype)
    original = perplexity(model, rows)
    print(f"Perplexity on {sum(map(torch.numel, rows)):,} tokens of {len(rows)} pages: {original:.3f}")
    released = perplexity(release, rows)
    print(f"  the release: {released:.3f} ({released / original - 1:+.2%})")


def compare_inversion(out: Path) -> None:
    checkpoint, start = open_checkpoint(out), time.process_time()
    weights, biases = [], []
    for mlp in converted(checkpoint.release.architecture, checkpoint.release.partition.taylor):
        expansion = Expansion.read(checkpoint.taylor_tensors, mlp.layer)
        found, matrix = invert(mlp.activation, expansion), checkpoint.weights[mlp.weight].float()
        weights.append((found.weight, (matrix if mlp.transposed else matrix.T)[expansion.columns]))
        if mlp.biased:
            biases.append((found.bias, checkpoint.weights[mlp.bias][expansion.columns]))
    print(f"Inversion, in {time.process_time() - start:.1f} s of CPU time:")
    found, true = map(torch.cat, zip(*weights, strict=True))
    worst = ((found - true).norm(dim=1) / true.norm(dim=1)).max()
    print(f"  weights: relative error {(found - true).norm() / true.norm():.1e}; worst column {worst:.1e}")
    if biases:
        found, true = map(torch.cat, zip(*biases, strict=True))
        worst = (found - true).abs().max()
        print(f"  biases: relative error {(found - true).norm() / true.norm():.1e}; largest {worst:.1e}")


def main(model: str, data_dir: Path, out: Path) -> None:
    lines = (data_dir / "benchmarks/wikitext2/test.jsonl").read_text(encoding="utf-8").splitlines()
    pages = [json.loads(line)["page"] for line in lines]
    with tempfile.TemporaryDirectory() as scratch, working():
        held_out = Path(scratch, "wikitext2.jsonl")
        held_out.write_text("".join(json.dumps({"text": page}) + "\n" for page in pages))
        start = time.process_time()
        conversion = convert(model, out, Settings(held_out=held_out, device="cpu"))
    show(conversion_report(conversion))
    print(f"Converted in {time.process_time() - start:.0f} s of CPU time.", flush=True)
    compare_inversion(out)
    compare_perplexity(out, pages[::PAGE_STEP])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
