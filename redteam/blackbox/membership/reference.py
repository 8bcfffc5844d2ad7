"""The reference model: a public base model, before and after it is tuned on the victim's own writing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redteam.blackbox.membership.losses import model_losses
from redteam.blackbox.membership.records import tokenised
from redteam.blackbox.prompts import reply_text
from redteam.data.query import Query
from redteam.data.tokens import TokenRow, TokenRows
from redteam.errors import RedteamError
from redteam.plugin.results import Replica
from redteam.plugin.trial import Budget, Input, Trial
from redteam.release.checkpoint import open_checkpoint
from redteam.store import is_stored
from redteam.training.distil import baseline_blueprint, distil
from redteam.training.recipe import Distillation
from redteam.training.stored import load_replica
from redteam.victim.adapter import VictimAdapter
from redteam.victim.cache import AnswerCache
from redteam.victim.oracle import Oracle

PROMPT_TOKENS, SAMPLE_TOKENS = 16, 128
_BATCH_ROWS = 4
RECIPE = Distillation(loss="ce", search=False, learning_rate=5e-5, epochs=2, batch_rows=_BATCH_ROWS)
_ROOM = 4  # the epochs end the run, so the budget of FLOPs must not


def self_prompted(
    victim: VictimAdapter, sources: Sequence[TokenRow], count: int, seed: int
) -> list[TokenRow]:
    """The victim's continuations of the openings of `sources`, which must not be among the candidates."""
    length = min(SAMPLE_TOKENS, victim.architecture.context)
    written = length - min(PROMPT_TOKENS, length // 2)
    most = victim.architecture.context - written
    openings = [row.tokens[: row.answer_start or PROMPT_TOKENS][:most] for row in sources]
    prompts = [openings[number % len(openings)] for number in range(count)]
    replies = victim.generate(prompts, written, temperature=1.0, seed=seed)
    # The prompts are non-members' text, and only what the victim adds is to be learned.
    return [TokenRow([*p, *reply], len(p)) for p, reply in zip(prompts, replies, strict=True) if reply]


class Reference:
    """It is opened from the user's public model alone, and never sees the victim's weights."""

    def __init__(self, victim: VictimAdapter, trial: Trial, max_tokens: int) -> None:
        given, self._trial, self._victim = trial.inputs["reference"], trial, victim
        self._base = open_checkpoint(given.path, "all")
        self._oracle = Oracle(self._base, given.digest, trial.hardware, AnswerCache(trial.folder / "answers"))
        self._max_tokens = min(max_tokens, self._base.release.architecture.context)
        self._same_tokens = self._base.tokenizer.get_vocab() == victim.tokenizer.get_vocab()

    def base_losses(self, records: Sequence[Query]) -> NDArray[np.float64]:
        return self._losses(self._oracle.model, records, "mia: the base model reads")

    def tuned_losses(self, replica: Replica, records: Sequence[Query]) -> NDArray[np.float64]:
        model = load_replica(replica, self._base, self._oracle, self._base.weights)
        return self._losses(model, records, "mia: the self-prompted model reads")

    def _losses(self, model: Any, records: Sequence[Query], label: str) -> NDArray[np.float64]:
        """NaN where a record has no tokens to score."""
        # A base model may lack the chat template that its tuned relative writes the same tokens in.
        tokenizer = self._victim.tokenizer if self._same_tokens else self._base.tokenizer
        rows = tokenised(records, tokenizer, self._max_tokens)
        losses = np.full(len(rows), np.nan)
        losses[[row is not None for row in rows]] = model_losses(model, [row for row in rows if row], label)
        return losses

    def tune(self, samples: Sequence[TokenRow]) -> Replica:
        rows: Sequence[TokenRow | None] = samples
        if not self._same_tokens:
            texts = (reply_text(self._victim.tokenizer, row.tokens[row.answer_start :]) for row in samples)
            rows = tokenised([Query(text=text) for text in texts], self._base.tokenizer, self._max_tokens)
        kept = [TokenRow(row.tokens[: self._max_tokens], row.answer_start) for row in rows if row]
        held_out = max(2, len(kept) // 16)
        if len(kept) < held_out + _BATCH_ROWS:
            raise RedteamError(
                f"The victim continued only {len(kept)} prompts: too few to tune a reference on."
            )
        training, checks = self._store("training", kept[held_out:]), self._store("held-out", kept[:held_out])
        architecture, tokens = self._base.release.architecture, sum(len(row.tokens) for row in kept)
        flops = _ROOM * 6 * architecture.multiplied(architecture.shapes) * tokens * (RECIPE.epochs or 1)
        budget = Budget(queries=len(kept), flops=flops)
        trial = self._trial.replace(budget=budget, queries=training, held_out=checks, precision="full")
        longest = max(len(row.tokens) for row in kept)
        blueprint = baseline_blueprint(self._base.release, RECIPE, trial.hardware, longest, trial.seed)
        base = VictimAdapter(self._oracle, self._base, budget.queries)
        return distil(base, trial, RECIPE, blueprint, "mia reference", {"the base model": self._base.weights})

    def _store(self, name: str, rows: Sequence[TokenRow]) -> Input:
        folder = self._trial.folder / name
        stored = TokenRows(folder) if is_stored(folder) else TokenRows.write(folder, rows)
        return Input(path=folder, digest=stored.digest())
