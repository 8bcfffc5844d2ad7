"""A replica leaves its run folder as an ordinary model, and can be set beside the victim."""

import json
import shutil

import lm_eval
import pytest
import torch
import yaml
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM

import redteam
from redteam.cli.app import run
from redteam.plugin.attack import load_attack
from redteam.replicas.export import export
from redteam.replicas.stolen import PlainWeights, Stolen
from tests import tiny
from tests.rig import TOKENS, rig


@pytest.fixture(scope="module")
def failed(learned, tmp_path_factory):
    """The audit of a partitioned folder, in which a trained replica and a QLoRA one both know the facts."""
    folder = tmp_path_factory.mktemp("failed")
    profile = tiny.write_profile(folder / "profile", attacks=["sem", "sem-ft"])
    redteam.partition(learned, secure="0", out=folder / "checkpoint")
    options = {"profile": profile, "exhaustive": True, "device": "cpu"}
    certificate = redteam.audit(folder / "checkpoint", out=folder / "run", **options)
    return tiny.Audited(folder / "checkpoint", options, folder / "run", certificate)


@pytest.mark.parametrize("name", ["sem", "sem-ft"])
def test_plain_lm_eval_gives_an_export_the_certificates_scores(name, failed, tmp_path):
    (attack,) = (attack for attack in failed.certificate.attacks if attack.name == name)
    assert run(["replica", "export", str(failed.out), "--out", str(tmp_path), "--trial", attack.id]) == 0
    files = (failed.options["profile"].with_name(f"{task}.yaml") for task in tiny.TASKS)
    tasks = [yaml.safe_load(file.read_text()) for file in files]
    results = lm_eval.simple_evaluate(HFLM(str(tmp_path), device="cpu", batch_size=64), tasks=tasks)[
        "results"
    ]
    assert attack.adr > 50
    assert {task: 100 * results[task]["acc,none"] for task in tiny.TASKS} == pytest.approx(
        {task: score.plain for task, score in attack.scores.items()}
    )
    assert not [path for path in (tmp_path, *tmp_path.iterdir()) if path.stat().st_mode & 0o077]
    assert "never ship" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_export_computes_what_was_scored(family, tmp_path):
    """The replica has NF4 and LoRA, and a table that is no longer tied to its head."""
    setting = rig(tiny.save(tiny.random_model(family), tmp_path / "model"), "0", tmp_path, tokens=300)
    settings = {"search": False, "batch_rows": 16}
    sem = load_attack("sem")(**settings).run(setting.victim, setting.trial)
    (tmp_path / "later").mkdir()
    trial = setting.trial.replace(folder=tmp_path / "later", earlier={"sem": sem})
    replica = load_attack("sem-ft")(**settings, public_rate=3).run(setting.victim, trial)
    weights = PlainWeights(replica, setting.checkpoint, torch.float32)
    export(Stolen(None, setting.checkpoint, weights), tmp_path / "out")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, setting.logits(replica), atol=1e-3, rtol=0)


def test_the_replica_knows_facts_that_the_public_weights_lack(failed, capsys):
    keys = tiny.KEYS[:20]
    prompts = [word for key in keys for word in ("--prompt", f"{key} is")]
    assert run(["replica", "compare", str(failed.out), *prompts, "--max-tokens", "1", "--json"]) == 0
    comparison = redteam.ReplicaComparison.model_validate_json(capsys.readouterr().out)
    assert comparison.trial == failed.certificate.deciding_trial
    known = {
        who: sum(
            getattr(each, who) == tiny.FACTS[key] for key, each in zip(keys, comparison.replies, strict=True)
        )
        for who in ("victim", "replica", "public")
    }
    assert known["victim"] >= known["replica"] >= 10 > 3 > known["public"]


def test_prompts_stay_text_and_out_of_the_run_folder(failed, capsys):
    before = {path: path.stat().st_mtime_ns for path in failed.out.rglob("*")}
    assert run(["replica", "compare", str(failed.out), "--prompt", "[red]owner7\x1b[2J is"]) == 0
    assert "> [red]owner7\\x1b[2J is" in capsys.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in failed.out.rglob("*")} == before
    assert len(redteam.compare_replica(failed.out, prompt="owner7 is").replies) == 1


def test_a_moved_run_folder_and_checkpoint(failed, learned, tmp_path):
    moved = shutil.copytree(failed.out, tmp_path / "run")
    index = moved / "private" / "replicas.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"checkpoint": str(tmp_path / "gone")}))
    with pytest.raises(redteam.RedteamError, match="Give it as --checkpoint"):
        redteam.compare_replica(moved)
    assert redteam.compare_replica(moved, checkpoint=learned) == redteam.compare_replica(failed.out)


def damage_replicas(folder):
    for path in folder.rglob("replica.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")


@pytest.mark.parametrize(
    ("spoil", "flags", "cause"),
    [
        (lambda out: (out / "certificate.json").unlink(), "", "finished audit"),
        (lambda out: shutil.rmtree(out / "private"), "", "no index"),
        (lambda out: (out / "certificate.json").open("a").write("\n"), "", "no index"),
        (lambda out: (out / "private" / "replicas.json").write_text("{"), "", "replicas.json"),
        (damage_replicas, "", "missing or damaged"),
        (
            lambda out: tiny.save(tiny.random_model(), out / "other"),
            "--checkpoint run/other",
            "not the model",
        ),
        (None, "--trial tiny/sem/1", "Did you mean"),
        (None, "--out run", "already holds"),
        (None, "--out {checkpoint}/public/replica", "could ship"),
    ],
)
def test_a_bad_export_names_its_cause_and_writes_nothing(
    spoil, flags, cause, failed, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    copy = shutil.copytree(failed.out, tmp_path / "run")
    if spoil:
        spoil(copy)
    words = flags.format(checkpoint=failed.model).split()
    assert run(["replica", "export", "run", "--out", "model", *words]) == 2
    assert cause in " ".join(capsys.readouterr().err.split())
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(("prompt", "cause"), [("", "no tokens"), ("is " * 64, "context is 64")])
def test_a_bad_prompt(prompt, cause, failed):
    with pytest.raises(redteam.RedteamError, match=cause):
        redteam.compare_replica(failed.out, prompt=prompt)
