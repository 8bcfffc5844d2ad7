"""Put together what an audit, or a worker that does part of one, works with."""

from redteam.execution.job import Executor
from redteam.hardware import GB
from redteam.release.checkpoint import Checkpoint
from redteam.release.identity import Identity
from redteam.runner.inputs import open_inputs
from redteam.runner.setup import Setup
from redteam.runner.workspace import Workspace
from redteam.store import Store
from redteam.victim.cache import AnswerCache
from redteam.victim.oracle import Oracle


def open_workspace(
    setup: Setup,
    checkpoint: Checkpoint,
    identity: Identity,
    prior: Checkpoint | None,
    store: Store,
    executor: Executor,
) -> Workspace:
    checkpoint.require_tokenizer()
    budget = setup.options.answer_cache
    cache = AnswerCache(store.private / "answers", None if budget is None else budget * GB)
    oracle = Oracle(checkpoint, identity.model_digest, setup.hardware, cache)
    inputs = open_inputs(setup, prior)
    return Workspace(setup, checkpoint, oracle, store, inputs, prior.weights if prior else None, executor)
