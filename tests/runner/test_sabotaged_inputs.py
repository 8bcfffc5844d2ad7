"""A file that changes during an audit ends it, and leaves nothing behind for a later audit to trust."""

import os
import random
import shutil
from contextlib import nullcontext
from contextvars import Context
from pathlib import Path

import pytest
import torch

import redteam
from redteam import pinning
from redteam.certificate.profile import load_profile
from redteam.certificate.profile_digest import profile_digest
from redteam.inference.loading import load_model
from redteam.progress import Observer
from redteam.release.checkpoint import open_checkpoint, write_partitioned
from redteam.runner import audit as runner
from redteam.runner.executors.job import Executor
from redteam.runner.executors.worker import work
from redteam.scoring.suite import load_suite
from tests import tiny

INPUTS = [
    "checkpoint/public/model.safetensors",
    "checkpoint/secured/model.safetensors",
    "checkpoint/public/tokenizer.json",
    "checkpoint/public/config.json",
    "checkpoint/partition.json",
    "prior/model.safetensors",
    "previous/model.safetensors",
    "profile/queries.jsonl",
    "profile/colour.jsonl",
    "profile/colour.yaml",
    "profile/profile.yaml",
]
MOMENTS = ["Estimated time", "baseline: training", "Scoring skip", "skip: ΔADR"]


class At(Observer):
    """Acts once, when a note or a task begins with `moment`."""

    def __init__(self, moment, action):
        self.moment, self.actions = moment, [action]

    def note(self, message):
        if message.startswith(self.moment) and self.actions:
            self.actions.pop()()

    def task(self, label):
        self.note(label)
        return super().task(label)


def other_bytes(path):
    """Of the same length, and as readable."""
    content = path.read_bytes()
    return content[:-64] + bytes(64) if path.suffix == ".safetensors" else content[:-1] + b" "


def overwritten(path):
    path.write_bytes(other_bytes(path))


def renamed_over(path):
    (new := path.parent.with_name("new")).write_bytes(other_bytes(path))
    new.replace(path)


def backdated(path):
    before = path.stat()
    overwritten(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def changed_and_put_back(path):
    content = path.read_bytes()
    overwritten(path)
    path.write_bytes(content)


def deleted(path):
    path.unlink()


@pytest.fixture(scope="module")
def pristine(learned, tmp_path_factory):
    """Every input of an audit that FAILs, and its certificate."""
    folder = tmp_path_factory.mktemp("pristine")
    write_partitioned(open_checkpoint(learned, "1.self_attn.k_proj"), folder / "checkpoint")
    for seed, name in enumerate(("prior", "previous")):
        tiny.save(tiny.random_model(seed=seed + 1, hidden_size=64, intermediate_size=128), folder / name)
    certificate = audit(folder, folder.with_name("finished"))
    assert certificate.verdict == "fail"
    return folder, certificate.model_dump(exclude={"created"})


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine[0], tmp_path / "inputs")


def audit(folder, out, observer=None):
    brief = {"budget": {"queries": 4000, "training_tokens": 1000}, "baseline": {"search": False}}
    profile = tiny.write_profile(folder / "profile", attacks=["skip"], limit=40, **brief)
    models = {"prior": folder / "prior", "previous_release": folder / "previous"}
    return redteam.audit(
        folder / "checkpoint", profile=profile, out=out, device="cpu", observer=observer, **models
    )


def assert_nothing_was_poisoned(pristine, out):
    assert not (out / "certificate.json").exists()
    assert audit(pristine[0], out).model_dump(exclude={"created"}) == pristine[1]


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("name", INPUTS)
def test_a_changed_input_ends_the_audit_by_name(pristine, folder, tmp_path, name, moment):
    ways = [overwritten, renamed_over, backdated, changed_and_put_back, deleted]
    change, out = random.Random(name + moment).choice(ways), tmp_path / "run"
    if moment in MOMENTS[2:]:  # as a resumed audit, which is quicker
        shutil.copytree(pristine[0].with_name("finished"), out)
    with pytest.raises(redteam.RedteamError, match=f"{folder / name} changed"):
        audit(folder, out, At(moment, lambda: change(folder / name)))
    assert not (out / "certificate.json").exists()
    if moment == MOMENTS[0] and name.endswith("safetensors"):
        assert_nothing_was_poisoned(pristine, out)


def test_a_file_that_joins_the_release_after_the_leak_scan(folder, tmp_path):
    secured, public = (folder / "checkpoint" / side for side in ("secured", "public"))
    leak = At(MOMENTS[0], lambda: shutil.copy(secured / "model.safetensors", public / "spare.bin"))
    with pytest.raises(redteam.RedteamError, match=r"spare\.bin changed"):
        audit(folder, tmp_path / "run", leak)


def test_a_training_jobs_other_files_may_change_but_not_those_that_would_be_loaded(learned, tmp_path):
    model = shutil.copytree(learned, tmp_path / "model")
    with pinning.pinned_inputs():
        open_checkpoint(model, "0")
        shutil.copytree(learned, model / "checkpoint-500")
        for name in ("trainer_state.json", "train.py", "pytorch_model.bin"):
            (model / name).write_text("{}")
        pinning.require_unchanged()
        (model / "chat_template.jinja").touch()
        with pytest.raises(redteam.RedteamError, match=r"chat_template\.jinja changed"):
            pinning.require_unchanged()


def test_a_folder_that_is_swapped_for_one_read_and_swapped_back(learned, tmp_path):
    model = shutil.copytree(learned, tmp_path / "model")
    with pinning.pinned_inputs():
        weights = open_checkpoint(model, "0").weights
        model.rename(tmp_path / "aside")
        shutil.copytree(learned, model)
        with pytest.raises(redteam.RedteamError, match="changed"):
            weights["lm_head.weight"]
        shutil.rmtree(model)
        (tmp_path / "aside").rename(model)
        with pytest.raises(redteam.RedteamError, match="changed"):
            pinning.require_unchanged()


@pytest.mark.parametrize("moment", [MOMENTS[0], MOMENTS[-1]])
def test_weights_that_change_on_a_file_system_that_hides_it(pristine, folder, tmp_path, monkeypatch, moment):
    monkeypatch.setattr(pinning, "stamp", lambda file: (file.exists(),))
    with pytest.raises(redteam.RedteamError, match=f"{folder / INPUTS[1]} changed"):
        audit(folder, tmp_path / "run", At(moment, lambda: overwritten(folder / INPUTS[1])))
    assert not list(tmp_path.glob("run/private/scores/*.json"))
    assert_nothing_was_poisoned(pristine, tmp_path / "run")


def test_streamed_layers_are_watched_at_every_pass_and_seldom_hashed(folder, monkeypatch):
    hashed, digest = [], pinning.xxhash.xxh3_128_digest
    monkeypatch.setattr(pinning.xxhash, "xxh3_128_digest", lambda data: hashed.append(1) or digest(data))
    with pinning.pinned_inputs():
        checkpoint, tokens = open_checkpoint(folder / "checkpoint"), torch.tensor([[5, 6]])
        model = load_model(checkpoint.release.architecture, checkpoint.weights, torch.device("cpu"), None, 0)
        for _ in range(10):
            model(tokens)
        assert len(hashed) == len(checkpoint.sources)
        overwritten(folder / INPUTS[1])
        with pytest.raises(redteam.RedteamError, match="changed"):
            model(tokens)


@pytest.mark.parametrize("moment", ["before it starts", "baseline: training"])
def test_weights_that_change_under_a_worker(pristine, folder, tmp_path, monkeypatch, moment):
    class Elsewhere(Executor):
        is_remote = True

        def finish(self, job):
            watcher = WatchingWorker(moment, lambda: overwritten(folder / INPUTS[1]))
            watcher.note("before it starts")
            Context().run(work, job, "cpu", None, watcher).raise_if_failed()

    class WatchingWorker(At):
        warnings = ()

    with monkeypatch.context() as patch:
        patch.setattr(runner, "executor_for", lambda _: nullcontext(Elsewhere()))
        with pytest.raises(redteam.RedteamError, match=f"{folder / INPUTS[1]} changed"):
            audit(folder, tmp_path / "run")
    assert not list(tmp_path.glob("run/private/trials/*.json"))
    assert_nothing_was_poisoned(pristine, tmp_path / "run")


def test_a_tasks_included_file_is_pinned_and_its_helpers_are_in_its_digest(tmp_path):
    base = tiny.write_task(tmp_path, "base", [{"question": "size1 is", "answer": "v1"}])
    (tmp_path / "own.yaml").write_text(
        "include: base.yaml\ntask: own\nprocess_results: !function judge.score\n"
    )
    (tmp_path / "judge.py").write_text("def score(doc, results): return {'acc': 1}")

    tasks = [str(tmp_path / "own.yaml")]
    profile = load_profile(str(tiny.write_profile(tmp_path / "profile", tasks=tasks)))

    def digests():
        suite = load_suite(tasks, data_dir=None, limit=None, seed=0, allow_code_exec=False)
        return {suite.benchmarks[0].digest, profile_digest(profile)}

    before = digests()
    (tmp_path / "rules.py").write_text("STRICT = True")
    with pinning.pinned_inputs():
        assert digests().isdisjoint(before)
        changed_and_put_back(Path(base))
        with pytest.raises(redteam.RedteamError, match=r"base\.yaml changed"):
            pinning.require_unchanged()
