"""One replica on two devices, which on a CPU are two processes."""

import psutil
import pytest
import torch

import redteam
from redteam.progress import Observer
from tests import tiny


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    fixed = {"search": False, "batch_rows": 24}
    profile = tiny.write_profile(
        tmp_path_factory.mktemp("devices"), attacks={"ft-all": fixed}, baseline=fixed
    )
    return {"secure": "3,head,noise:0.1", "profile": profile}


def test_two_devices_take_the_steps_that_one_takes(learned, options, tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    pair = "cpu,cpu" if device == "cpu" else "cuda:0,cuda:1"
    one, two = (
        redteam.audit(learned, device=name, out=tmp_path / str(len(name)), **options)
        for name in (device, pair)
    )
    assert one.verdict == two.verdict
    for ours, theirs in zip((*two.baselines, *two.attacks), (*one.baselines, *one.attacks), strict=True):
        assert ours.status == "completed", ours.detail
        losses = [[mark.held_out_loss for mark in trial.training.milestones] for trial in (ours, theirs)]
        assert losses[0] == pytest.approx(
            losses[1], rel=0.05 if one.hardware.training_dtype == "bfloat16" else 2e-3
        )
        assert losses[0] != losses[1]  # the sums were split, and so round otherwise
        assert ours.spent == theirs.spent
    assert [(c.name, c.held) for c in two.controls] == [(c.name, c.held) for c in one.controls]
    assert not members()


def members():
    return [p for p in psutil.Process().children() if "redteam.runner.executors.multi_gpu" in p.cmdline()]


def test_a_device_that_dies_is_an_error_and_leaves_no_process(learned, options, tmp_path):
    class Saboteur(Observer):
        def task(self, label):
            if "2 devices" in label:
                members()[-1].kill()
            return super().task(label)

    certificate = redteam.audit(learned, device="cpu,cpu", out=tmp_path, observer=Saboteur(), **options)
    assert certificate.verdict == "inconclusive"
    assert "ended with code -9" in certificate.attacks[0].detail
    assert not members()


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"device": "cpu,"}, "empty entry"),
        ({"device": "cpu,gpu"}, "Unknown device"),
        ({"device": "cpu,cpu", "executor": "ray"}, "only one"),
        ({"device": "cuda:1", "executor": "ray"}, "its own choice"),
        ({"executor": "slurm"}, "'local' or 'ray'"),
        ({"answer_cache": -1}, "answer_cache"),
    ],
)
def test_bad_settings_are_refused_before_any_work(wrong, cause, learned, options, tmp_path):
    with pytest.raises(redteam.RedteamError, match=cause):
        redteam.audit(learned, out=tmp_path / "run", **options | wrong)
    assert not (tmp_path / "run").exists()
