"""Stored work is used only if it is intact, and came from this very code."""

import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import redteam
from redteam.hardware import detect
from redteam.progress import Observer
from redteam.store import Store, is_stored, plugin_digest, store_text
from redteam.training.step import Stepper
from redteam.victim.cache import AnswerCache
from tests import tiny

ROOT = Path(__file__).parents[2]
KINDS = [
    "private/answers/*.safetensors",
    "private/fidelity/*.json",
    "private/queries/*/*/index.i64",
    "private/queries/*/*/tokens.i32",
    "private/queries/*/index.i64",
    "private/queries/*/tokens.i32",
    *["private/rounding/*.json"] * detect("cpu").native_bf16,
    "private/scores/*.json",
    "private/trials/*.json",
    "private/trials/*/long.json",
    "private/trials/*/long.state",
    "private/trials/*/probe-*.json",
    "private/trials/*/replica.safetensors",
    "private/trials/*/step-*.safetensors",
    "private/**/.*.checksums",
]
UNREAD = ["private/README.txt", "redteam-run.json", ".redteam.lock"]


def truncated(content, _):
    return content[: len(content) // 2]


def zeroed(content, _):
    """Of a file of tensors, only the values: its header would give the damage away."""
    kept = 8 + int.from_bytes(content[:8], "little") if content[8:9] == b"{" else 0
    return content[:kept].ljust(len(content), b"\0")


def flipped(content, draw):
    damaged = bytearray(content)
    damaged[draw.randrange(len(content) // 2, len(content))] ^= 1 << draw.randrange(8)
    return bytes(damaged)


class Notes(Observer):
    def __init__(self):
        self.lines = []

    def note(self, message):
        self.lines.append(message)


def outcome(certificate):
    return certificate.model_dump(exclude={"created"})


@pytest.fixture(scope="module")
def interrupted(learned, tmp_path_factory):
    """A run folder whose attack is near the end of its training, and the FAIL that it will end in."""
    folder = tmp_path_factory.mktemp("interrupted")
    brief = {"budget": {"queries": 4000, "training_tokens": 2000}, "baseline": {"search": False}}
    stage = {
        "queries": "self",
        "self_written": 64,
        "limit": 40,
        "attacks": {"ft-closed": {"batch_rows": 4}},
    } | brief
    options = {
        "secure": "3.self_attn.k_proj",
        "profile": tiny.write_profile(folder / "profile", **stage),
        "device": "cpu",
        "precision": "full",
    }
    step, out = Stepper.step, folder / "run"

    def stop_after_a_snapshot(*arguments):
        if any(out.glob("private/trials/*/step-*")):
            raise KeyboardInterrupt
        return step(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REDTEAM_SAVE_SECONDS", "0")
        patch.setattr(Stepper, "step", stop_after_a_snapshot)
        with pytest.raises(KeyboardInterrupt):
            redteam.audit(learned, out=out, **options)
    return tiny.Audited(learned, options, out, redteam.audit(learned, out=folder / "unbroken", **options))


def test_the_kinds_below_are_all_that_a_run_folder_holds(interrupted):
    files = {path for path in interrupted.out.rglob("*") if path.is_file()}
    assert files == {path for kind in (*KINDS, *UNREAD) for path in interrupted.out.glob(kind)}
    assert interrupted.certificate.verdict == "fail"


@pytest.mark.parametrize("damage", [truncated, zeroed, flipped])
@pytest.mark.parametrize("kind", KINDS)
def test_damaged_work_is_done_again_and_named(interrupted, tmp_path, kind, damage):
    out, notes, draw = shutil.copytree(interrupted.out, tmp_path / "run"), Notes(), random.Random(kind)
    for path in (paths := sorted(out.glob(kind))):
        path.write_bytes(damage(path.read_bytes(), draw))
    assert outcome(interrupted.again(out, observer=notes)) == outcome(interrupted.certificate)
    named = {Path(match[1]) for line in notes.lines if (match := re.match("(.+) is damaged", line))}
    assert named
    assert named <= set(paths) or kind.endswith("checksums")


@pytest.mark.parametrize("damage", [truncated, zeroed, flipped])
def test_damage_outside_the_store_changes_nothing_or_is_an_error(interrupted, tmp_path, damage):
    out, draw = shutil.copytree(interrupted.out.with_name("unbroken"), tmp_path / "run"), random.Random(0)
    for path in (out / "certificate.json", out / "private" / "README.txt"):
        path.write_bytes(damage(path.read_bytes(), draw))
    assert outcome(interrupted.again(out)) == outcome(interrupted.certificate)
    marker = out / "redteam-run.json"
    marker.write_bytes(damage(marker.read_bytes().strip(), draw))
    with pytest.raises(redteam.RedteamError, match=r"damaged|version"):
        interrupted.again(out)
    assert not (out / "certificate.json").exists()


def test_a_finished_trial_that_lost_its_replica_is_done_again(interrupted, tmp_path):
    out = shutil.copytree(interrupted.out.with_name("unbroken"), tmp_path / "run")
    for path in out.rglob("replica.safetensors"):
        path.unlink()
    assert outcome(interrupted.again(out)) == outcome(interrupted.certificate)


def test_queries_damaged_during_the_audit_end_it(interrupted, tmp_path):
    class Damage(Observer):
        def task(self, label):
            for path in tmp_path.glob(KINDS[3]) if "training" in label else ():
                path.write_bytes(zeroed(path.read_bytes(), None))
            return super().task(label)

    with pytest.raises(redteam.RedteamError, match=r"tokens\.i32 changed"):
        interrupted.again(tmp_path, observer=Damage())


def test_one_entry_cannot_stand_in_for_another(tmp_path):
    ours, theirs = tmp_path / "ours.json", tmp_path / "theirs.json"
    store_text(ours, "1")
    store_text(theirs, "2")
    assert is_stored(ours)
    for name in ("{}.json", ".{}.json.checksums"):
        shutil.copy(tmp_path / name.format("theirs"), tmp_path / name.format("ours"))
    assert not is_stored(ours)


def test_a_change_to_any_code_that_computes_misses_the_cache(tmp_path):
    """The tree is laid out as a wheel installs it."""
    package = shutil.copytree(ROOT / "redteam", tmp_path / "redteam")
    for name in ("attacks", "audits", "datasets_cfg"):
        shutil.copytree(ROOT / name, package / name)

    def place():
        program = "import redteam.store as s; print(s.Store(s.Path('run')).place('trials', 'same'))"
        return subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)

    places = [place()]
    for name in ("hardware.py", "attacks/skip.py", "datasets_cfg/suites/probes.yaml", "new/module.py"):
        (package / name).parent.mkdir(exist_ok=True)
        with (package / name).open("a") as file:
            file.write("\n")
        places.append(place())
    assert len(set(places)) == len(places)
    (package / "render" / "new.py").touch()
    assert place() == places[-1]


def test_an_audit_by_other_code_reuses_nothing(interrupted, tmp_path, monkeypatch):
    out = shutil.copytree(interrupted.out.with_name("unbroken"), tmp_path / "run")
    before = {section.name: set(section.iterdir()) for section in out.glob("private/*/")}
    monkeypatch.setattr("redteam.store._OWN_SOURCE", "other code")
    assert outcome(interrupted.again(out)) == outcome(interrupted.certificate)
    for name, entries in before.items():
        assert len(set((out / "private" / name).iterdir()) - entries) == len(entries), name


@pytest.mark.parametrize(
    ("module", "edited"),
    [("pack.attack", "pack/deep/steps.py"), ("pack.attack", "beside/rates.txt"), ("lone", "steps.py")],
)
def test_a_change_anywhere_in_a_plug_ins_package_misses_the_cache(tmp_path, monkeypatch, module, edited):
    for name in ("pack/__init__.py", "pack/deep/steps.py", "beside/__init__.py", "lone.py", "steps.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (info := tmp_path / "pack-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: pack\nVersion: 1\n")
    (info / "top_level.txt").write_text("pack\nbeside\n")
    monkeypatch.syspath_prepend(tmp_path)

    def loaded():
        return plugin_digest(type("Own", (), {"__module__": module}))

    before = loaded()
    assert loaded() == before
    (tmp_path / edited).write_text("RATE = 2")
    assert loaded() != before


def test_other_codes_answers_go_only_when_this_code_stores_its_own(tmp_path, monkeypatch):
    AnswerCache(tmp_path).get("key", lambda: {"answer": torch.ones(2)})
    (theirs,) = tmp_path.glob("*.safetensors")
    monkeypatch.setattr("redteam.store._OWN_SOURCE", "other code")
    cache = AnswerCache(tmp_path)
    assert theirs.exists()
    assert cache.get("key", lambda: {"answer": torch.zeros(2)})["answer"].tolist() == [0, 0]
    assert not theirs.exists()


def test_customize_leaves_a_private_folder_of_the_users_alone(tmp_path):
    (notes := tmp_path / "private" / "README.txt").parent.mkdir(mode=0o755)
    notes.write_text("mine")
    with Store(tmp_path, "customize").claimed():
        assert (notes.read_text(), notes.parent.stat().st_mode & 0o777) == ("mine", 0o755)
