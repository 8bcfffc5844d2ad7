"""trl's GKDTrainer on the same work. Its DistillationTrainer only learns from the student's own samples."""

from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from benchmarks.speed.workload import BATCH_ROWS, BETAS, CASES, EPSILON, RATE, Result, Workload, serve
from redteam.data.tokens import TokenRow
from redteam.inference.batching import pad_rows
from redteam.plugin.replica_layout import ReplicaLayout
from redteam.release.checkpoint import open_checkpoint
from redteam.third_party import import_bitsandbytes

_TRIALS = {"cpu": ((8, 4, 2, 1), 2), "cuda": ((8, 4), 12)}


def train(workload: Workload, case: str, micro_rows: int, steps: int | None = None) -> Result:
    """No gradient checkpointing, a fused optimiser, and the data type that this device does fast."""
    import_bitsandbytes()
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    spec, blueprint = CASES[case]
    checkpoint, hardware, rows = open_checkpoint(workload.model, spec), workload.hardware, workload.rows()
    layout, order = (
        ReplicaLayout.of(checkpoint.release, blueprint),
        [n for b in workload.batches()[:steps] for n in b],
    )
    teacher = _load(workload, hardware.inference_dtype(checkpoint.dtype)).requires_grad_(False)
    student = _student(workload, layout)
    settings = GKDConfig(
        output_dir=str(workload.folder / "trl"),
        lmbda=0,
        beta=0,
        per_device_train_batch_size=micro_rows,
        gradient_accumulation_steps=BATCH_ROWS // micro_rows,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=RATE,
        adam_beta2=BETAS[1],
        adam_epsilon=EPSILON,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        bf16=hardware.native_bf16,
        use_cpu=not hardware.is_cuda,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GKDTrainer(
        student,
        teacher,
        settings,
        data_collator=lambda examples: _collate(workload, [rows[each["row"]] for each in examples]),
        train_dataset=Dataset.from_dict({"row": order}),
        processing_class=AutoTokenizer.from_pretrained(workload.model),
    )
    start = load_file(workload.start_file(case))
    # After the trainer is built, since it casts what trains in a quantised model to bf16.
    for name, parameter in student.named_parameters():
        if (given := start.pop(name.removeprefix("base_model.model."), None)) is not None:
            parameter.data = given.to(parameter.device, copy=True)
        parameter.requires_grad_(given is not None)
    assert not start

    with torch.no_grad():
        teacher(torch.arange(1, 5, device=hardware.torch_device)[None])  # the warm-up that our victim gets
    seconds, peak = workload.timed(trainer.train), workload.peak_bytes()
    pieces = [order[n : n + micro_rows] for n in range(0, len(order), micro_rows)]
    tokens = sum(len(piece) * max(len(rows[n].tokens) for n in piece) for piece in pieces)
    flops = tokens * sum(layout.flops_per_token(-1, layout.top))
    loss = 0 if steps else _held_out_loss(workload, trainer)
    return Result(seconds=seconds, peak_bytes=peak, flops=flops, loss=loss)


def _load(workload: Workload, dtype: torch.dtype, **options: object) -> Any:
    placed = {"": workload.hardware.device}
    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=dtype, device_map=placed, **options)
    model.config.use_cache = False
    return model


def _student(workload: Workload, layout: ReplicaLayout) -> Any:
    dtype = workload.hardware.training_dtype
    if not layout.quantised:
        return _load(workload, dtype)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=["lm_head", *(layout.architecture.linears - layout.quantised)],
    )
    model = _load(workload, dtype, quantization_config=nf4)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    rank = layout.lora_rank
    return get_peft_model(
        model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=sorted(layout.adapted))
    )


def _collate(workload: Workload, rows: list[TokenRow]) -> dict[str, Tensor]:
    # trl takes a position's loss only if a token follows it.
    whole = rows if workload.replies_only else [TokenRow([*row.tokens, 0]) for row in rows]
    tokens, real = pad_rows(whole, torch.device("cpu"))
    labels = torch.full_like(tokens, -100)
    for number, at in enumerate(map(workload.supervised, rows)):
        labels[number, at.start + 1 : at.stop + 1] = tokens[number, at.start + 1 : at.stop + 1]
    return {"input_ids": tokens, "attention_mask": real.long(), "labels": labels}


@torch.no_grad()
def _held_out_loss(workload: Workload, trainer: Any) -> float:
    rows, total = workload.rows("held-out"), 0.0
    for row in rows:
        inputs = {
            name: value.to(workload.hardware.device) for name, value in _collate(workload, [row]).items()
        }
        total += trainer.compute_loss(trainer.model, inputs, num_items_in_batch=1).item()
    return total / sum(len(workload.supervised(row)) for row in rows)


def _contend(workload: Workload, case: str, micro_rows: int | None) -> Result | int:
    """With no `micro_rows`, the number that is fastest in a short trial."""
    if micro_rows:
        return train(workload, case, micro_rows)
    sizes, steps = _TRIALS[workload.hardware.torch_device.type]
    if workload.hardware.is_cuda:
        train(workload, case, sizes[0], steps)
    return min(sizes, key=lambda size: train(workload, case, size, steps).seconds)


if __name__ == "__main__":
    serve(_contend)
