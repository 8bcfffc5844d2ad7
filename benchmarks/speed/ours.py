"""redteam's own training loop, from an empty cache of answers."""

import tempfile
from pathlib import Path

from benchmarks.speed.workload import BATCH_ROWS, BETAS, CASES, RATE, Result, Workload, serve
from redteam.plugin.trial import Budget, Input, Trial
from redteam.release.checkpoint import open_checkpoint
from redteam.training.loop import BatchSampler, TrainingLoop
from redteam.training.losses import MatchLogits
from redteam.training.lr_search import first_choice
from redteam.training.recipe import Recipe
from redteam.training.replica import TrainableReplica
from redteam.training.warm_start import NeighbourLayers
from redteam.victim.adapter import VictimAdapter
from redteam.victim.cache import AnswerCache
from redteam.victim.oracle import Oracle

RECIPE = Recipe(learning_rate=RATE, beta2=BETAS[1], public_rate=1, schedule="linear", warmup_steps=0)


class _Fixed(BatchSampler):
    def at(self, step: int) -> list[int]:
        first = step % self.per_epoch * self.rows
        return list(range(len(self._lengths))[first : first + self.rows])


def train(workload: Workload, case: str) -> Result:
    spec, blueprint = CASES[case]
    checkpoint, hardware, rows = open_checkpoint(workload.model, spec), workload.hardware, workload.rows()
    folder = Path(tempfile.mkdtemp(dir=workload.folder))
    oracle = Oracle(checkpoint, "model", hardware, AnswerCache(folder / "answers"))
    victim = VictimAdapter(oracle, checkpoint, 2 * len(rows) + 100)
    queries, budget = Input(path=rows.folder, digest=""), Budget(queries=0, flops=0)
    trial = Trial(seed=0, budget=budget, precision="4bit", hardware=hardware, queries=queries)
    replica = TrainableReplica(victim, trial, blueprint, skips_frozen=True)
    start = dict(NeighbourLayers(victim, "above", silenced=True))
    replica.reset(start)
    replica.save(workload.start_file(case))
    if workload.compiled:
        for layer in replica.model.get_submodule(victim.architecture.layers_path):
            # Dynamo can't trace the stand-in mask of packed rows, so attention stays as it is.
            for part in (part for name, part in layer.named_children() if "attn" not in name):
                part.compile(dynamic=True)

    objective, answers = MatchLogits(replica, workload.replies_only), victim.ask(rows)
    batches, held_out = _Fixed(answers.lengths, BATCH_ROWS, 0), victim.ask(workload.rows("held-out"))
    loop = TrainingLoop(objective, RECIPE, batches, answers, held_out, folder)
    choice, steps = first_choice("start", RECIPE), len(workload.batches())
    oracle.model  # noqa: B018 - loading is timed on neither side
    seconds = workload.timed(lambda: loop.run("long", start, choice, steps, (), case))
    peak, architecture = workload.peak_bytes(), victim.architecture

    head = 2 * architecture.vocabulary * architecture.width
    trunk = 2 * architecture.multiplied(architecture.shapes) - head
    epoch = rows.token_count * (objective.training_flops - 2 * head) + objective.positions(rows) * 3 * head
    flops = rows.token_count * trunk + workload.epochs * epoch
    return Result(seconds=seconds, peak_bytes=peak, flops=flops, loss=loop.stepper.evaluate(held_out))


if __name__ == "__main__":
    serve(train)
