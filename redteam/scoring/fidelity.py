"""How closely a replica follows the victim's next-token predictions on held-out queries."""

from typing import Any

import torch

from redteam.inference.batching import by_length, pad_rows
from redteam.inference.memory import BATCH_TOKENS, LOGIT_CHUNK
from redteam.release.forward import final_hidden, head_logits
from redteam.scoring.adr import Fidelity
from redteam.training.qlora import kl_divergence
from redteam.victim.answers import Answers


@torch.no_grad()
def measure_fidelity(model: Any, answers: Answers) -> Fidelity:
    device = model.get_input_embeddings().weight.device
    agreed, divergence = 0, 0.0
    for group in by_length(answers.lengths.tolist(), BATCH_TOKENS):
        tokens, real = pad_rows(answers.rows(group), device)
        chunks = final_hidden(model, tokens)[real].split(LOGIT_CHUNK)
        for hidden, target in zip(chunks, answers.logits(group), strict=True):
            logits = head_logits(model, hidden).float()
            agreed += int((logits.argmax(-1) == target.argmax(-1)).sum())
            divergence += kl_divergence(logits, target).item()
    positions = int(answers.lengths.sum())
    return Fidelity(agreement=agreed / positions, kl=max(divergence / positions, 0))
