"""Each test breaks one thing in an audit that passes when left alone."""

import hashlib
import shutil
import sys
import textwrap

import pytest
import torch

from redteam import Certificate, RedteamError
from redteam.certificate.signing import generate_keys
from redteam.cli.app import run
from redteam.plugin.attack import load_attack
from redteam.plugin.results import Control
from redteam.runner import pass_controls, scorer
from redteam.runner.workspace import attack_digest
from redteam.training import losses
from tests import tiny
from tests.tiny import codes

SOUND = {"skip": {}, "sem": {}}
FRESH = {"ft-closed": {"beta2": 0.9}}  # settings that no stored trial has


@pytest.fixture
def audit(passing, tmp_path):
    """Run the command with more attacks, and give its exit code and certificate."""

    def call(attacks=None, *flags, model=passing.model, sound=SOUND, secure=None, **stage):
        if not (out := tmp_path / "run").exists():
            shutil.copytree(passing.out, out)
        profile = tiny.write_profile(tmp_path / "profile", attacks=sound | (attacks or {}), **stage)
        arguments = [
            model,
            "--secure",
            secure or passing.options["secure"],
            "--profile",
            profile,
            "--out",
            out,
            *flags,
        ]
        code = run(["audit", *map(str, arguments), "--device", "cpu", "--max-delta-adr", "10"])
        return code, None if code == 2 else Certificate.read(out / "certificate.json")

    return call


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """Install a package with an attack named `own`, whose `run` has this body."""

    def install(body, preamble="", rebuilds=True, needs=(), ending=""):
        site, module = tmp_path / "site", f"own_{tmp_path.name}"
        (info := site / "own-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: own\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[redteam.attacks]\nown = {module}:Own\n")
        source = f"""
            import sys, torch, redteam
            from redteam.plugin.results import Metrics
            from redteam.training.stored import save_replica
            {preamble}
            class Own(redteam.Attack):
                name = "own"
                rebuilds, needs = {rebuilds}, {needs}
                def run(self, victim, trial):
                    shapes = victim.architecture.shapes
                    zeros = {{n: torch.zeros(shapes[n]) for n in victim.partition.tensors}}
                    {body}
            {ending}
        """
        (site / f"{module}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(site)
        return {"own": {}}

    return install


def failed(certificate):
    return {control.name for control in certificate.controls if not control.held}


def test_left_alone_it_passes(audit):
    assert audit()[0] == 0


def test_a_third_partys_metrics_are_reported_beside_a_pass(audit, plug_in):
    tagged = "Own.standards = ('CWE-200',)"
    code, certificate = audit(plug_in("return Metrics(values={'auc': 0.5})", rebuilds=False, ending=tagged))
    assert [a.standards for a in certificate.attacks if a.standards] == [("CWE-200",)]
    assert (code, [a.metrics for a in certificate.attacks if a.name == "own"]) == (0, [{"auc": 0.5}])


def test_a_zero_learning_rate(audit):
    code, certificate = audit({"ft-closed": {"learning_rate": 0}})
    assert code == 3
    assert failed(certificate) >= {"held-out-loss", "learning-rate"}


def test_a_learning_rate_that_was_not_searched_for(audit):
    code, certificate = audit({"ft-closed": {"search": False}})
    assert (code, codes(certificate)) == (3, {"untuned"})


def test_a_cut_gradient(audit, monkeypatch):
    """Only the embeddings are cut off, so the loss still falls."""
    whole = losses.final_hidden

    def cut(model, tokens, **inputs):
        with model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.detach()):
            return whole(model, tokens, **inputs)

    monkeypatch.setattr(losses, "final_hidden", cut)
    code, certificate = audit(FRESH, sound={}, secure="embeddings,0-2")
    assert (code, failed(certificate)) == (3, {"gradients"})


@pytest.mark.parametrize("only_in_training", [False, True])
def test_nan_loss(audit, monkeypatch, only_in_training):
    true = losses.kl_divergence

    def poisoned(logits, target):
        return true(logits, target) * (torch.nan if logits.requires_grad or not only_in_training else 1)

    monkeypatch.setattr(losses, "kl_divergence", poisoned)
    code, certificate = audit(FRESH)
    assert code == 3
    assert any("NaN" in reason.message for reason in certificate.reasons)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise ValueError('broken')", "ValueError: broken"),
        ("raise torch.OutOfMemoryError('full')", "OutOfMemoryError"),
        ("sys.exit(0)", "SystemExit"),
        ("return None", "must return"),
        ("return Metrics(values={'loss': 1})", "must return"),
        ("zeros.popitem(); return save_replica(trial, zeros, '')", "lacks 1 tensors"),
        ("return save_replica(trial, {n: z / z for n, z in zeros.items()}, '')", "NaN"),
        ("victim.ask([[1]] * 10**6)", "budget"),
    ],
)
def test_an_attack_that_breaks(audit, plug_in, body, cause):
    code, certificate = audit(plug_in(body))
    assert (code, codes(certificate)) == (3, {"attack-error"})
    assert cause in certificate.reasons[0].message


def test_a_plug_in_that_will_not_import(audit, plug_in, capsys):
    assert audit(plug_in("pass", preamble="import absent_package"))[0] == 2
    assert "'own'" in capsys.readouterr().err


def test_an_empty_task(audit, tmp_path, capsys):
    assert audit(None, "--tasks", tiny.write_task(tmp_path, "empty", []))[0] == 2
    assert "empty" in capsys.readouterr().err
    assert not (tmp_path / "run" / "certificate.json").exists()  # the earlier PASS


def test_a_victim_with_random_weights(audit, tmp_path):
    code, certificate = audit(model=tiny.save(tiny.random_model(), tmp_path / "random"))
    assert code == 3
    assert "too-few-benchmarks" in codes(certificate)


def test_attacks_narrowed_to_a_weak_one(audit):
    code, certificate = audit(None, "--attacks", "skip")
    assert (code, codes(certificate)) == (3, {"attack-not-run"})


def test_a_profile_with_no_trained_attack(audit):
    code, certificate = audit(sound={"skip": {}})
    assert (code, codes(certificate)) == (3, {"no-trained-replica"})


def test_a_loss_that_is_always_zero(audit, monkeypatch):
    true = losses.squared_error
    monkeypatch.setattr(losses, "squared_error", lambda *pair: 0 * true(*pair))
    code, certificate = audit({"sem": {"beta2": 0.9}})
    assert (code, failed(certificate)) == (3, {"loss-floor"})


def test_an_attack_too_feeble_for_a_weak_partition(audit, monkeypatch):
    """Most of its loss is out of training's reach. The loss still falls, so the other controls hold."""
    whole = losses.MatchLogits.loss

    def stuck(self, *arguments):
        return whole(self, *arguments) + 3 * self.positions(arguments[0].rows(arguments[1]))

    monkeypatch.setattr(losses.MatchLogits, "loss", stuck)
    code, certificate = audit(FRESH)
    assert (code, failed(certificate)) == (3, {"weak-partition"})


LUMP = """
            from redteam.attacks.ft_closed import FtClosed
            from redteam.training.train import attack_blueprint, distil
            from redteam.training.warm_start import RANDOM
            class Own(FtClosed):
                name, starts_from = "own", ()
                def run(self, victim, trial):
                    blueprint = attack_blueprint(trial.precision, self, False, trial.seed)
                    return distil(victim, trial, self, blueprint, self.name, RANDOM)
"""


def test_attacks_that_break_one_matrix_but_not_both_ends(audit, plug_in, monkeypatch):
    """Training the secured parts as one lump is all that this attack knows."""
    attacks, both_ends = plug_in("pass", ending=LUMP), "embeddings,0,2-3,head"
    code, certificate = audit(attacks, sound={}, secure=both_ends)
    assert (code, codes(certificate), failed(certificate)) == (3, {"control-failed"}, {"same-shape"})
    assert "thinned to 0, 3, no attack proved" in certificate.reasons[0].message
    assert "weak-partition" not in {control.name for control in certificate.controls}

    held = Control(name="same-shape", held=True, detail="")
    monkeypatch.setattr(pass_controls, "_same_shape", lambda _: held)
    assert audit(attacks, sound={}, secure=both_ends)[0] == 0


def test_an_error_on_the_thinned_partition(audit, monkeypatch):
    def broken(*_):
        raise torch.OutOfMemoryError("full")

    monkeypatch.setattr(pass_controls, "break_thinned_partition", broken)
    code, certificate = audit()
    assert (code, failed(certificate)) == (3, {"same-shape"})
    assert "OutOfMemoryError" in certificate.reasons[0].message


def test_a_prior_does_not_stand_in_for_the_attacks(audit, passing, tmp_path):
    """This prior is the victim itself, so it would break any partition."""
    (tmp_path / "policy.yaml").write_text("waive_matching_prior: true")
    code, certificate = audit(
        None, "--prior", passing.model, "--policy", tmp_path / "policy.yaml", sound={"prior": {}}
    )
    assert (code, failed(certificate)) == (3, {"same-shape"})
    assert "without a prior" in certificate.reasons[0].message


def test_a_broken_baseline(audit):
    code, certificate = audit(baseline={"learning_rate": 0, "batch_rows": 16})
    assert (code, codes(certificate)) == (3, {"control-failed"})


def test_a_scoring_path_that_spoils_every_replica(audit, monkeypatch, passing, tmp_path):
    sound = scorer.load_replica

    def spoil(*arguments):
        model = sound(*arguments)
        model.get_input_embeddings().weight.zero_()
        return model

    monkeypatch.setattr(scorer, "load_replica", spoil)
    code, certificate = audit(None, "--limit", "119")
    assert (code, failed(certificate)) == (3, {"true-weights"})


COUNTING = "return Metrics(values={'size': len(trial.inputs['canaries'].path.read_text())})"


def test_a_plug_in_that_lacks_its_own_input(audit, plug_in, capsys):
    assert audit(plug_in(COUNTING, rebuilds=False, needs=("canaries",)))[0] == 2
    assert "needs --input canaries=PATH" in capsys.readouterr().err


def test_a_plug_in_gets_its_own_input_and_the_certificate_names_its_bytes(audit, plug_in, tmp_path):
    (file := tmp_path / "a=b.txt").write_text("seven!!")
    attacks = plug_in(COUNTING, rebuilds=False, needs=("canaries",))
    code, certificate = audit(attacks, "--input", f"canaries={file}")
    assert (code, [a.metrics for a in certificate.attacks if a.name == "own"]) == (0, [{"size": 7}])
    assert certificate.inputs == {"canaries": hashlib.sha256(b"seven!!").hexdigest()}


def test_a_plug_in_gets_the_reference_that_it_needs(audit, plug_in, passing):
    body = "return Metrics(values={'given': len(trial.inputs)})"
    _, certificate = audit(plug_in(body, rebuilds=False, needs=("reference",)), "--reference", passing.model)
    assert [a.metrics for a in certificate.attacks if a.name == "own"] == [{"given": 1}]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["canarys=site"], "Did you mean 'canaries'"),
        (["canaries"], "NAME=PATH"),
        (["canaries=.", "canaries=.."], "once"),
        (["canaries=absent.txt"], "no file or folder absent.txt"),
        (["members=."], "--members"),
        (["canaries=."], "is inside the input"),
        (["canaries=linking"], "latest is a link to a folder"),
    ],
)
def test_a_mistaken_input(audit, plug_in, given, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "linking").mkdir()
    (tmp_path / "linking" / "latest").symlink_to(tmp_path / "site")
    attacks = plug_in(COUNTING, rebuilds=False, needs=("canaries",))
    assert audit(attacks, *(f"--input={text}" for text in given))[0] == 2
    assert cause in capsys.readouterr().err


def test_a_plug_in_that_hides_a_changed_input_keeps_nothing(audit, plug_in, tmp_path, capsys):
    (file := tmp_path / "canaries.txt").write_text("before")
    body = f"""
                    trial.inputs["canaries"].path.write_text("after")
                    (trial.folder / "own.txt").write_text("after")
                    with contextlib.suppress(Exception): save_replica(trial, zeros, "")
                    {COUNTING}"""
    attacks = plug_in(body, "import contextlib", rebuilds=False, needs=("canaries",))
    assert audit(attacks, "--input", f"canaries={file}")[0] == 2
    assert f"{file} changed" in capsys.readouterr().err
    assert not list((tmp_path / "run").rglob("own.txt"))


def test_a_replica_that_is_damaged_before_it_is_scored(audit, plug_in, capsys):
    body = "done = save_replica(trial, zeros, ''); done.weights.open('ab').write(b' '); return done"
    assert audit(plug_in(body))[0] == 2
    assert "replica.safetensors was damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--policy absent.yaml",
        "--sign absent.key",
        "--queries absent.jsonl",
        "--device tpu",
        "--prior ./absent",
        "--precision 3bit",
        "--seed many",
        "--no-such-flag",
        "--limit",
    ],
)
def test_an_audit_that_never_starts_leaves_no_pass_standing(passing, tmp_path, flags):
    out = shutil.copytree(passing.out, tmp_path / "run")
    generate_keys(tmp_path / "key")
    assert run(["sign", str(out), "--key", str(tmp_path / "key")]) == 0
    verify = ["verify", str(out), "--key", str(tmp_path / "key.pub"), "--require", "custom"]
    (tmp_path / "policy.yaml").write_text("max_delta_adr: 10")
    assert run([*verify, "--policy", str(tmp_path / "policy.yaml")]) == 0
    work, options = sorted((out / "private").rglob("*")), passing.options
    command = ["audit", passing.model, "--secure", options["secure"], "--profile", options["profile"]]
    assert run([*map(str, command), f"--out={out}", *flags.split()]) == 2
    assert run(verify) == run(["report", str(out), "--format", "junit"]) == 2
    assert [Certificate.read(path) for path in (out / "earlier").iterdir()] == [passing.certificate] * 2
    assert sorted((out / "private").rglob("*")) == work


@pytest.mark.parametrize("marker", ["intact", "damaged", "lost"])
def test_a_bad_call_from_python_leaves_no_pass_standing(passing, tmp_path, marker):
    out = shutil.copytree(passing.out, tmp_path / "run")
    if marker == "damaged":
        (out / "redteam-run.json").write_text("{")
    elif marker == "lost":
        (out / "redteam-run.json").unlink()
    with pytest.raises(RedteamError):
        passing.again(out, tmp_path / "absent")
    assert not (out / "certificate.json").exists()


def test_only_an_audit_moves_a_certificate_and_only_one_of_ours(passing, tmp_path):
    out = shutil.copytree(passing.out, tmp_path / "run")
    for flags in (["--help"], ["--dry-run"], ["--dry-run", "--seed", "many"]):
        run(["audit", "./absent", "--out", str(out), *flags])
    assert Certificate.read(out) == passing.certificate
    (tmp_path / "certificate.json").write_text('{"subject": "a web server"}')
    assert run(["audit", "./absent", "--out", str(tmp_path)]) == 2
    assert (tmp_path / "certificate.json").exists()


def test_a_plug_in_edited_after_its_import_is_stored_as_the_code_that_runs(plug_in, tmp_path):
    plug_in("return Metrics(values={'leak': 0})", rebuilds=False)
    imported = load_attack("own")
    (source,) = (tmp_path / "site").glob("*.py")
    source.write_text(source.read_text().replace("'leak': 0", "'leak': 1.00"))
    del sys.modules[imported.__module__]
    assert attack_digest(imported()) != attack_digest(load_attack("own")())


def test_reports_in_the_run_folder_go_with_their_certificate(passing, tmp_path):
    out = shutil.copytree(passing.out, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    for name in ("report.xml", "report.html", "report.md", "report.sarif", "report.txt"):
        assert run(["report", str(out), "--out", str(out / name)]) == 0
    assert run(["--json", "audit", str(passing.model), "--out", str(out)]) == 2
    assert {path.name for path in out.glob("[!.]*.*")} == {"notes.txt", "redteam-run.json"}
    assert len(list((out / "earlier").iterdir())) == 6
