"""A worker's side of a job, done in this process so that it can be sabotaged."""

import shutil
from contextlib import nullcontext

import pytest

import redteam
from redteam.runner import audit as runner
from redteam.runner.executors.job import Executor
from redteam.runner.executors.worker import work
from redteam.training.step import Stepper
from tests import tiny


@pytest.fixture
def audit(learned, tmp_path, monkeypatch):
    """Audit with each job changed by `change` on its way to the worker."""
    profile = tiny.write_profile(tmp_path / "profile", attacks=["skip", "sem"], limit=40)

    def run(change, until=None):
        class Here(Executor):
            is_remote = True

            def finish(self, job):
                work(change(job), "cpu", until).raise_if_failed()

        monkeypatch.setattr(runner, "executor_for", lambda _: nullcontext(Here()))
        return redteam.audit(learned, secure="0", profile=profile, device="cpu", out=tmp_path / "run")

    return run


def test_a_worker_with_other_weights_refuses(audit, tmp_path):
    other = tiny.save(tiny.random_model(hidden_size=64, intermediate_size=128), tmp_path / "other")
    with pytest.raises(redteam.RedteamError, match="are not the audit's"):
        audit(lambda job: job.replace(checkpoint=other))
    assert not (tmp_path / "run" / "certificate.json").exists()


def test_a_worker_that_cannot_see_the_run_folder_refuses(audit, tmp_path):
    with pytest.raises(redteam.RedteamError, match="at the same paths"):
        audit(lambda job: job.replace(options=job.options.replace(out=tmp_path / "elsewhere")))


def test_an_attack_that_breaks_on_a_worker_is_an_error_and_is_not_tried_again(audit, monkeypatch):
    tries = []

    def broken(*_):
        tries.append(1)
        raise ValueError("no luck")

    def change(job):
        if job.attack == "sem":
            monkeypatch.setattr(Stepper, "step", broken)
        return job

    certificate = audit(change)
    assert (certificate.attacks[-1].status, certificate.attacks[-1].detail) == (
        "error",
        "ValueError: no luck",
    )
    assert (certificate.verdict, len(tries)) == ("inconclusive", 1)


def test_a_worker_stops_at_the_time_limit_and_a_resumed_audit_sends_only_what_is_left(audit):
    sent = []

    def note(job):
        sent.append(job.label)
        return job

    assert "time limit" in audit(note, until=1).attacks[0].detail
    assert audit(note).attacks == audit(note).attacks
    assert sent == ["baseline", "baseline", "skip", "sem"]


def test_a_worker_attacks_the_thinned_partition(passing, tmp_path, monkeypatch):
    out, sent = shutil.copytree(passing.out, tmp_path / "run"), []

    class Here(Executor):
        is_remote = True

        def finish(self, job):
            if job.kind == "same-shape":
                sent.append(job.label)
                work(job, "cpu").raise_if_failed()

    monkeypatch.setattr(runner, "executor_for", lambda _: nullcontext(Here()))
    assert passing.again(out).controls == passing.certificate.controls
    assert sent == ["same-shape of sem"]


def test_without_room_for_answers_the_results_are_the_same(passing, tmp_path):
    shutil.copytree(passing.out, tmp_path / "run")
    for kind in ("answers", "trials", "fidelity"):
        shutil.rmtree(tmp_path / "run" / "private" / kind)
    again = passing.again(tmp_path / "run", attacks="sem", answer_cache=0)
    assert not list((tmp_path / "run" / "private" / "answers").iterdir())
    ours, theirs = (next(a for a in each.attacks if a.name == "sem") for each in (again, passing.certificate))
    assert (ours.training, ours.delta_adr) == (theirs.training, theirs.delta_adr)
