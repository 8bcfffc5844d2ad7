import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from redteam import Certificate
from redteam.api import checkpoints
from redteam.cli import commands
from redteam.cli.app import run
from tests import tiny


@pytest.fixture
def checkpoint(learned, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run(["partition", str(learned), "--secure", "bottom:1", "--out", "checkpoint"]) == 0
    capsys.readouterr()
    return tmp_path / "checkpoint"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_help_and_certificates_need_no_torch():
    program = """
import sys, redteam.certificate.record, redteam.render.terminal
from redteam.cli.app import run
assert run(["--help"]) == run(["audit", "--help"]) == 0
assert "torch" not in sys.modules
"""
    assert "Exit codes" in subprocess.check_output([sys.executable, "-c", program], text=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("audit ./absent", "./absent does not exist"),
        ("audit truncated", "model.safetensors is truncated"),
        ("audit checkpoint/public --secure 9", "layers 0 to 3"),
        ("audit checkpoint/public --secure 1", "Weights are missing"),
        ("audit checkpoint --attacks ft-al", "Did you mean 'ft-all'?"),
        ("audit checkpoint --profile quik", "Did you mean 'quick'?"),
        ("audit checkpoint --profile key.yaml", "unknown key 'stages.0.budgit'"),
        ("audit checkpoint --profile setting.yaml", "unknown key 'rate'"),
        ("audit checkpoint --policy key.yaml", "unknown key"),
        ("audit checkpoint --out taken", "taken already holds something else"),
        ("audit checkpoint --out checkpoint/public/run", "which ships"),
        ("audit checkpoint --queries absent.jsonl", "absent.jsonl"),
        ("audit checkpoint --data-dir absent", "absent does not exist"),
        ("audit checkpoint --time-limit soon", "not a duration"),
        ("audit checkpoint --max-delta-adr nan", "finite"),
        ("audit checkpoint --precision 8bit", "4bit"),
        ("audit checkpoint --device cuda:99", "not available"),
        ("audit checkpoint --unheard-of", "--unheard-of"),
        ("partition checkpoint --secure 0 --out taken", "taken already holds something else"),
        ("inspect taken", "not a checkpoint"),
        ("demo --out taken", "taken already holds something else"),
    ],
)
def test_bad_input_is_one_message_and_changes_nothing(arguments, cause, checkpoint, tmp_path, capsys):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes.txt").write_text("mine")
    weights = shutil.copytree(checkpoint, tmp_path / "truncated") / "public" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    tiny.write_profile(tmp_path / "p", budgit=1).rename("key.yaml")
    tiny.write_profile(tmp_path / "p", attacks={"sem": {"rate": 1}}).rename("setting.yaml")
    before = contents(tmp_path)
    assert run(arguments.split()) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.startswith("Error: ")
    assert output.err.count("\n") == 1
    assert cause in output.err
    assert contents(tmp_path) == before


def test_an_audit_in_a_new_process_prints_json_alone_and_opens_no_connection(checkpoint, profile):
    """Imports count too: bitsandbytes, peft and datasets each have a way of calling out."""
    program = """
import os, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        os._exit(99)
sys.addaudithook(refuse)
from redteam.cli import main
main()
"""
    arguments = ["audit", "checkpoint", "--profile", profile, "--json", "--attacks", "sem-ft"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout) == json.loads(
        (checkpoint.parent / "redteam-run/certificate.json").read_text()
    )
    assert "Estimated time" in done.stderr
    assert not any(noise in done.stderr for noise in ("Warning", "[transformers]", "\x1b", "\r", "it/s"))


def test_a_leak_fails_inspect_and_audit_before_any_training(checkpoint, profile, capsys):
    assert run(["inspect", "checkpoint"]) == 0
    public, secured = (checkpoint / side / "model.safetensors" for side in ("public", "secured"))
    save_file(load_file(public) | load_file(secured), "both.safetensors")
    shutil.move("both.safetensors", public)
    capsys.readouterr()
    assert run(["inspect", "checkpoint", "--json"]) == 1
    assert len(json.loads(capsys.readouterr().out)["leak_scan"]["leaks"]) == 9
    assert run(["audit", "checkpoint", "--profile", str(profile)]) == 1
    assert not (checkpoint.parent / "redteam-run" / "private" / "trials").exists()


def test_a_dry_run_prints_the_plan_and_writes_nothing(checkpoint, tmp_path, capsys):
    before = contents(tmp_path)
    assert run(["audit", "checkpoint", "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("Stage 51k", "ft-all", "Peak memory", "Disk", "Estimated time"))
    assert contents(tmp_path) == before


def test_attacks_are_listed_with_their_settings(capsys):
    assert run(["attacks", "--json"]) == 0
    listed = {attack["name"]: attack for attack in json.loads(capsys.readouterr().out)}
    assert "learning_rate" in listed["sem"]["settings"]
    assert run(["attacks"]) == 0
    assert "linear-solve" in capsys.readouterr().out


def test_the_demo_runs_to_its_fail_and_explains_it(learned, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checkpoints, "DEMO_MODEL", str(learned))
    monkeypatch.setattr(
        checkpoints, "DEMO_PROFILE", str(tiny.write_profile(tmp_path / "profile", attacks=["skip"]))
    )
    monkeypatch.setattr(checkpoints, "DEMO_SPEC", "top:1")
    arguments = ["demo", "--out", str(tmp_path / "demo")]
    assert run(arguments) == 0
    printed = capsys.readouterr()
    certificate = Certificate.read(tmp_path / "demo" / "run")
    assert (certificate.verdict, certificate.partition.spec) == ("fail", "top:1")
    assert f"$ redteam partition {learned} --secure top:1" in printed.err
    assert " ".join(commands.explain(certificate).split()) in " ".join(printed.out.replace("│", " ").split())
    assert "public weights alone" in printed.out.partition("$ redteam replica compare")[2]
    assert "`redteam audit` would exit 1." in commands.explain(certificate)
    assert run(arguments) == 0
    assert Certificate.read(tmp_path / "demo" / "run").attacks == certificate.attacks


def test_the_demo_explains_with_the_certificates_own_figures(passing):
    certificate = passing.certificate
    (attack,) = (attack for attack in certificate.attacks if attack.id == certificate.deciding_trial)
    (baseline,) = (baseline for baseline in certificate.baselines if baseline.id == attack.baseline_id)
    # Figures that all differ, so that none can stand in for another.
    delta = attack.delta_adr.replace(estimate=49.2, low=40, high=60)
    attack = attack.replace(adr=61.4, delta_adr=delta, spent=attack.spent.replace(queries=1234))
    said = commands.explain(certificate.replace(attacks=[attack], baselines=[baseline.replace(adr=12.2)]))
    assert f"With 1,234 queries, {attack.name} built a replica that keeps 61% of the model's scores" in said
    assert "With everything secured, the same budget got 12%." in said
    assert "give away: 49 points, where 10 are allowed. In CI, `redteam audit` would exit 0." in said
    assert commands.explain(certificate.replace(attacks=[])).startswith("No attack could be measured")
