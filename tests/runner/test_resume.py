import errno
import os
import subprocess
import sys
import time

import pytest

import redteam
from redteam.cli.app import run
from redteam.progress import Observer
from redteam.store import Store
from redteam.training import loop
from redteam.training.step import Stepper
from tests import tiny

ATTACK = "ft-all"


@pytest.fixture(scope="module")
def command(learned, tmp_path_factory):
    profile = tiny.write_profile(tmp_path_factory.mktemp("resume"), attacks=[ATTACK])
    return ["audit", str(learned), "--secure", "0", "--profile", str(profile), "--device", "cpu", "--out"]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return run([*command, str(out)]), result(out)


def result(out):
    replicas = {path.read_bytes() for path in out.rglob("replica.safetensors")}
    return redteam.Certificate.read(out / "certificate.json").model_dump(exclude={"created"}), replicas


def on_step(monkeypatch, action):
    """Call `action` with the count of training steps so far, before each one."""
    steps, step = [], Stepper.step

    def counted(*arguments):
        action(len(steps))
        steps.append(None)
        return step(*arguments)

    monkeypatch.setattr(Stepper, "step", counted)
    return steps


def test_an_audit_killed_in_mid_training_ends_as_an_unbroken_one(command, unbroken, tmp_path, monkeypatch):
    environment = os.environ | {"REDTEAM_SAVE_SECONDS": "0"}
    with subprocess.Popen([sys.executable, "-m", "redteam", *command, tmp_path], env=environment) as process:
        trials = tmp_path / "private" / "trials"
        # The baseline is finished, and the attack is in its long run.
        while process.poll() is None and not (
            any(trials.glob("*.json")) and any(trials.glob("*/long.state"))
        ):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -9
    assert not (tmp_path / "certificate.json").exists()

    steps = on_step(monkeypatch, lambda _: None)
    assert (run([*command, str(tmp_path)]), result(tmp_path)) == unbroken
    assert not list(tmp_path.rglob("*.partial"))
    assert 0 < len(steps) < unbroken[1][0]["attacks"][0]["training"]["steps"] + 100


def test_ctrl_c_a_full_disk_and_a_time_limit_lose_nothing(command, unbroken, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("REDTEAM_SAVE_SECONDS", "0")
    arguments = [*command, str(tmp_path)]

    def interrupt(steps):
        if steps == 11:
            raise KeyboardInterrupt

    def fill_disk(_tensors, path, **_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        on_step(patch, interrupt)
        assert run(arguments) == 130
    with monkeypatch.context() as patch:
        patch.setattr(loop, "save_tensors", fill_disk)
        assert run(arguments) == 2
        assert "No space left" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        clock = time.monotonic
        steps = on_step(patch, lambda _: None)
        patch.setattr(time, "monotonic", lambda: clock() + 7200 * (len(steps) > 12))
        assert run([*arguments, "--time-limit", "1h"]) == 3
        assert "time limit" in result(tmp_path)[0]["reasons"][0]["message"]
    assert (run(arguments), result(tmp_path)) == unbroken


def test_a_crash_leaves_no_earlier_pass_standing(passing, tmp_path):
    class Crash(Observer):
        def note(self, message):
            if "ΔADR" in message:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        passing.again(tmp_path / "run", observer=Crash())
    assert not (tmp_path / "run" / "certificate.json").exists()


def test_two_audits_cannot_share_a_run_folder(command, tmp_path, capsys):
    with Store(tmp_path).claimed():
        assert run([*command, str(tmp_path)]) == 2
    assert "Another audit is using" in capsys.readouterr().err
