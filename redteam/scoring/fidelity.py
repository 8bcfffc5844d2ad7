"""How closely a replica follows the victim's next-token predictions on held-out queries."""

from typing import Any

import torch

from redteam.inference.batching import padded_batches
from redteam.inference.likelihood import logit_chunks
from redteam.release.forward import device_of
from redteam.scoring.adr import Fidelity
from redteam.training.losses import kl_divergence
from redteam.victim.answers import Answers


@torch.no_grad()
def measure_fidelity(model: Any, answers: Answers) -> Fidelity:
    agreed, divergence = 0, 0.0
    for group, tokens, real in padded_batches(answers.rows(range(len(answers))), device_of(model)):
        for logits, target in zip(logit_chunks(model, tokens, real), answers.logits(group), strict=True):
            agreed += int((logits.argmax(-1) == target.argmax(-1)).sum())
            divergence += kl_divergence(logits, target).item()
    positions = int(answers.lengths.sum())
    return Fidelity(agreement=agreed / positions, kl=max(divergence / positions, 0))
