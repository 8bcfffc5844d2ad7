"""Make a victim with known members: distilgpt2, fine-tuned on a random half of some AG News rows.

    python -m benchmarks.membership DATA OUT

OUT gets the model, members.jsonl and non-members.jsonl. docs/measurements.md has the audits.
"""

import json
import random
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "distilbert/distilgpt2"
ROWS, EPOCHS, BATCH_ROWS, RATE = 240, 3, 8, 5e-5


def main(data: Path, out: Path) -> None:
    draw = random.Random(0)
    lines = (data / "privacy" / "ag_news" / "test.jsonl").read_text(encoding="utf-8").splitlines()
    rows = draw.sample(lines, ROWS)
    members = rows[: ROWS // 2]
    out.mkdir(parents=True)
    for name, half in (("members", members), ("non-members", rows[ROWS // 2 :])):
        (out / f"{name}.jsonl").write_text("\n".join(half) + "\n", encoding="utf-8")

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(BASE).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    texts = sorted((json.loads(line)["text"] for line in members), key=len)
    batches = [texts[start : start + BATCH_ROWS] for start in range(0, len(texts), BATCH_ROWS)]
    for _ in range(EPOCHS):
        for batch in draw.sample(batches, len(batches)):
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
            model(**inputs, labels=labels).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
    model.save_pretrained(out / "model")
    tokenizer.save_pretrained(out / "model")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
