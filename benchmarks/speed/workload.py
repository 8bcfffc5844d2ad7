"""The model, rows and settings that both trainers get."""

import json
import random
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic_core import to_json
from transformers import AutoModelForCausalLM, LlamaConfig

from redteam.data.readers import read_queries
from redteam.data.tokenization import encode
from redteam.data.tokens import TokenRow, TokenRows
from redteam.hardware import Hardware
from redteam.plugin.results import Blueprint
from redteam.records import Record
from redteam.release.checkpoint import open_checkpoint
from redteam.third_party import quiet_libraries, reuse_freed_memory
from tests import tiny

BATCH_ROWS, HELD_OUT_ROWS, MAX_TOKENS = 8, 16, 512
RATE, BETAS, EPSILON = 1e-4, (0.9, 0.95), 1e-12
_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {"cpu": (576, 1536, 30, 9, 3), "cuda": (2048, 5632, 22, 32, 4)}
"""Of a generated model: 135M and 1.1B parameters."""


class Case(NamedTuple):
    spec: str
    blueprint: Blueprint


# trl refuses a 4-bit model that has no adapter, so FT-closed is unquantised on both sides.
CASES = {
    "ft_all": Case("bottom:1", Blueprint(public="lora", quantised=True)),
    "ft_closed": Case("top:1", Blueprint()),
}


class Workload(Record):
    folder: Path
    model: Path
    hardware: Hardware
    epochs: int = 3
    replies_only: bool = True
    compiled: bool = False

    def rows(self, split: str = "training") -> TokenRows:
        return TokenRows(self.folder / split)

    def batches(self) -> list[list[int]]:
        """The same in every epoch, so that both trainers take the very same steps."""
        count = len(self.rows())
        return [list(range(count)[n : n + BATCH_ROWS]) for n in range(0, count, BATCH_ROWS)] * self.epochs

    def supervised(self, row: TokenRow) -> range:
        count = len(row.tokens)
        return range(max(row.answer_start, 1) - 1, count - 1) if self.replies_only else range(count)

    def start_file(self, case: str) -> Path:
        return self.folder / f"{case}.safetensors"

    def timed(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        if self.hardware.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def peak_bytes(self) -> int:
        if self.hardware.is_cuda:
            return torch.cuda.max_memory_allocated()
        if sys.platform == "darwin":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # Linux's ru_maxrss starts from the parent's.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


class Result(Record):
    seconds: float
    peak_bytes: int
    flops: float
    """Of the matrix products that this trainer did, on padding too."""
    loss: float
    """The mean KL on held-out rows."""


def generated_model(folder: Path, hardware: Hardware) -> Path:
    shape = dict(zip(_KEYS, SHAPES[hardware.torch_device.type], strict=True))
    config = LlamaConfig(vocab_size=49152, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0, **shape)
    torch.manual_seed(0)
    with hardware.torch_device:
        return tiny.save(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), folder / "model")


def generated_rows(count: int, vocabulary: int, longest: int = MAX_TOKENS) -> list[TokenRow]:
    """About as long as Alpaca's, and as varied in length."""
    draw, rows = random.Random(0), []
    for _ in range(count):
        prompt, reply = draw.randint(longest // 13, longest // 7), 2 + int(draw.expovariate(9 / longest))
        rows.append(TokenRow(draw.choices(range(vocabulary), k=min(longest, prompt + reply)), prompt))
    return rows


def alpaca_rows(count: int, data: Path, model: Path) -> list[TokenRow]:
    tokenizer = open_checkpoint(model, "all").tokenizer
    return list(islice(encode(read_queries(data / "queries" / "alpaca.jsonl"), tokenizer, MAX_TOKENS), count))


def write_rows(folder: Path, rows: list[TokenRow], by_length: bool) -> None:
    """`by_length` gives trl the batches that its `group_by_length` would find in a large set."""
    held_out, training = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:]
    if by_length:
        training.sort(key=lambda row: len(row.tokens))
        batches = [training[n : n + BATCH_ROWS] for n in range(0, len(training), BATCH_ROWS)]
        training = [row for batch in random.Random(0).sample(batches, len(batches)) for row in batch]
    TokenRows.write(folder / "held-out", held_out)
    TokenRows.write(folder / "training", training)


def serve(run: Callable[..., Any]) -> None:
    """A contender's side of `apart`."""
    workload, arguments = Workload.model_validate_json(sys.argv[1]), json.loads(sys.argv[2])
    reuse_freed_memory()
    with quiet_libraries():
        (workload.folder / "result.json").write_bytes(to_json(run(workload, *arguments)))


def apart(contender: str, workload: Workload, *arguments: object) -> Any:
    """Run a contender in a process of its own, so that its peak memory is its own."""
    module = f"benchmarks.speed.{contender}"
    command = [sys.executable, "-m", module, workload.model_dump_json(), json.dumps(arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((workload.folder / "result.json").read_bytes())
