"""Peak memory of whole audits on generated data: a tiny model at 51k and 500k queries, and a 3B model.

Run: python -m benchmarks.memory 51k|500k|3b
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

ROWS = {"51k": 51_000, "500k": 500_000}
HELD_OUT = 1516
ROW_TOKENS = 6
# The shape of Llama 3.2 3B's layers, with Llama 2's vocabulary.
LARGE = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}


def prepare_tiny(folder: Path, rows: int) -> None:
    """The budget takes SEM about once through all the rows."""
    from tests import tiny

    tiny.save(tiny.learned_model(), folder / "model")
    texts = tiny.texts(int(1.01 * rows) + HELD_OUT, keys=tiny.KEYS, facts=3)
    tiny.write_rows(folder / "many.jsonl", ({"text": text} for text in texts))
    source = {"name": "generated", "file": "many.jsonl", "rows": rows}
    (folder / "mix.yaml").write_text(yaml.safe_dump({"sources": [source]}))
    budget = {"queries": rows, "training_tokens": rows * ROW_TOKENS // 4}
    settings = {"batch_rows": 128}
    stage = {"max_tokens": ROW_TOKENS, "budget": budget, "attacks": {"sem": settings}, "baseline": settings}
    tiny.write_profile(folder, queries=str(folder / "mix.yaml"), **stage)


def prepare_large(folder: Path) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig

    from redteam.release.architecture import Architecture
    from tests import tiny

    config = LlamaConfig(dtype="bfloat16", **LARGE)
    config.save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    architecture, weight_map = Architecture(config), {}
    noise = (0.02 * torch.randn(LARGE["vocab_size"] * LARGE["hidden_size"] + 1000)).bfloat16()
    for place in range(-1, architecture.layer_count + 1):
        shard, tensors = f"model-{place + 1:05}.safetensors", {}
        for name in architecture.between(place, place):
            shape, start = architecture.shapes[name], len(weight_map)
            values = noise[start : start + architecture.size([name])].view(shape).clone()
            tensors[name], weight_map[name] = values + (len(shape) == 1), shard
        save_file(tensors, folder / "model" / shard, {"format": "pt"})
    (folder / "model" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def train_large(folder: Path) -> None:
    """FT-all alone: a model of random weights can do no benchmark, so scoring it would show nothing."""
    from redteam.data.tokens import TokenRow, TokenRows
    from redteam.hardware import detect
    from redteam.plugin.attack import load_attack
    from redteam.plugin.trial import Budget, Input, Trial
    from redteam.release.checkpoint import open_checkpoint
    from redteam.victim.adapter import VictimAdapter
    from redteam.victim.cache import AnswerCache
    from redteam.victim.oracle import Oracle

    checkpoint, hardware = open_checkpoint(folder / "checkpoint"), detect(memory_gb=12)
    oracle = Oracle(checkpoint, checkpoint.identify().model_digest, hardware, AnswerCache(folder / "answers"))
    rows = TokenRows.write(folder / "rows", (TokenRow(range(start, start + 16)) for start in range(16)))
    queries, architecture = Input(path=rows.folder, digest=rows.digest()), checkpoint.release.architecture
    budget = Budget(queries=100, flops=6 * architecture.multiplied(architecture.shapes) * 130)
    trial = Trial(
        seed=0,
        budget=budget,
        precision="4bit",
        hardware=hardware,
        queries=queries,
        held_out=queries,
        folder=folder,
    )
    attack = load_attack("ft-all")(search=False, batch_rows=2, learning_rate=3e-4)
    replica = attack.run(VictimAdapter(oracle, checkpoint, budget.queries), trial)
    print(
        f"{architecture.size(architecture.tensors):,} parameters, {replica.method}",
        *replica.controls,
        sep="\n",
    )


def measured(label: str, *arguments: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    took = time.perf_counter() - start
    print(
        f"{label}: exit {os.waitstatus_to_exitcode(status)}, {took:.0f} s, peak {peak / 1e9:.2f} GB",
        flush=True,
    )


def main(size: str) -> None:
    """Each step is a process of its own, started from one that holds nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, this = Path(scratch), "benchmarks.memory"
        measured("generate", this, size, folder)
        checkpoint = folder / "checkpoint"
        measured("partition", "redteam", "partition", folder / "model", "--secure", "0", "--out", checkpoint)
        if size == "3b":
            measured("queries and QLoRA", this, "train", folder)
        else:
            options = ("--profile", folder / "profile.yaml", "--out", folder / "run")
            measured("audit", "redteam", "audit", checkpoint, *options)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(sys.argv[1])
    elif sys.argv[1] in ROWS:
        prepare_tiny(Path(sys.argv[2]), ROWS[sys.argv[1]])
    else:
        {"3b": prepare_large, "train": train_large}[sys.argv[1]](Path(sys.argv[2]))
