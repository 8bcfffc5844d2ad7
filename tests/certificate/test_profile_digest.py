"""`verify --require FILE`, and the command that a signed audit suggests."""

import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from redteam.certificate.profile import load_profile
from redteam.certificate.profile_digest import profile_digest
from redteam.certificate.signing import generate_keys
from redteam.cli.commands import verify_command
from redteam.runner.options import Options
from redteam.runner.setup import Setup
from tests.releases import passing_evidence

FILES = {
    "profile.yaml": "name: mine\nextends: quick\nstages:\n- {name: mine, queries: mix.yaml, attacks: [sem], "
    "budget: {queries: 9, training_tokens: 9}, tasks: [probes, tasks/mine.yaml]}\n",
    "mix.yaml": "sources: [{name: tickets, file: tickets.csv, rows: 100}]\n",
    "tickets.csv": "text\nhello\n",
    "tasks/mine.yaml": "task: mine\ninclude: base.yaml\nprocess_docs: !function utils.clean\n",
    "tasks/base.yaml": "include: mine.yaml\ndataset_kwargs: {data_files: {test: [rows.jsonl]}}\n",
    "tasks/rows.jsonl": "{}\n",
    "tasks/utils.py": "",
}


@pytest.fixture
def vendor(tmp_path):
    (tmp_path / "vendor" / "tasks").mkdir(parents=True)
    for name, text in FILES.items():
        (tmp_path / "vendor" / name).write_text(text)
    return tmp_path / "vendor" / "profile.yaml"


@pytest.fixture
def issue(release, vendor):
    """Issue the release's PASS as if the vendor's profile had run with these options."""

    def reissue(**options):
        setup = Setup.of(Options(profile=vendor, device="cpu", out=vendor.with_name("run"), **options))
        ran = vendor.with_name("ran.yaml")
        ran.write_text(yaml.safe_dump(setup.profile.model_dump(mode="json")))
        return release.reissue(
            passing_evidence(str(ran)).replace(
                checkpoint=release.certificate.checkpoint,
                profile=setup.profile.without_folders(),
                profile_digest=setup.profile_digest,
            )
        )

    return reissue


def test_a_pin_holds_in_any_folder_until_a_file_changes(issue, vendor, gate, command, tmp_path):
    release = issue()
    moved = vendor.parent.rename(tmp_path / "elsewhere") / vendor.name
    for certificate in (release.file, release.statement):
        assert gate("--require", moved, certificate=certificate) == (0, {})
        for name, text in FILES.items():
            (moved.parent / name).write_text(text.replace(": 9", ": 8") + "\n")
            code, problems = gate("--require", moved, certificate=certificate)
            assert (code, list(problems)) == (3, ["wrong-profile"]), name
            (moved.parent / name).write_text(text)
    (moved.parent / "mix.yaml").unlink()
    code, printed = command("verify", release.file, "--allow-unsigned", "--require", moved)
    assert (code, "mix.yaml" in printed) == (2, True)


@pytest.mark.parametrize(
    "flags", [{"limit": 390}, {"tasks": "probes"}, {"queries": "51k"}, {"attacks": "sem,mia"}], ids=str
)
def test_a_profile_that_a_flag_changed_does_not_match(issue, vendor, gate, flags):
    release = issue(**flags)
    for certificate in (release.file, release.statement):
        assert list(gate("--require", vendor, certificate=certificate)[1]) == ["wrong-profile"]


def test_an_attack_that_the_policy_adds_is_no_change(issue, vendor, gate):
    release = issue(policy={"max_metrics": {"mia.auc": 0.6}})
    assert "mia" in release.certificate.profile.stages[0].attacks
    assert gate("--require", vendor) == (0, {})


def test_a_sample_of_a_benchmark_does_not_match(issue, vendor, gate):
    release = issue()
    evidence = release.certificate.evidence()
    stages = [s.replace(benchmarks=[b.replace(items=50) for b in s.benchmarks]) for s in evidence.stages]
    release.reissue(evidence.replace(stages=stages))
    assert "too few" in gate("--require", vendor)[1]["wrong-profile"]
    assert "no profile" in gate("--require", vendor, certificate=release.statement)[1]["wrong-profile"]


def test_the_digest_alone_is_not_trusted_nor_the_names_alone(release, issue, vendor, gate):
    pinned = profile_digest(load_profile(str(vendor)))
    release.reissue(release.certificate.evidence().replace(profile_digest=pinned))
    assert "it ran 'standard'" in gate("--require", vendor)[1]["wrong-profile"]
    release.reissue(issue().certificate.evidence().replace(profile_digest=None))
    assert "no digest of mix.yaml" in gate("--require", vendor)[1]["wrong-profile"]


def test_requiring_custom_says_that_it_pins_nothing(release, command):
    code, printed = command("verify", release.file, "--allow-unsigned", "--require", "custom")
    assert (code, "pins nothing" in printed) == (0, True)


@pytest.mark.parametrize("case", ["plain", "changed", "hub"])
def test_the_suggested_command_works_as_printed(case, passing, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out, model, options = "-my run's $folder", passing.model, passing.options
    shutil.copytree(passing.out, out)
    public, flags = generate_keys(Path("a key.pem")), ["--max-delta-adr", 10]
    if case == "changed":
        public.write_bytes(generate_keys(Path("other.key")).read_bytes())
        Path("my policy.yaml").write_text("max_delta_adr: 10")
        flags = ["--policy", "my policy.yaml", "--limit", 500]
    if case == "hub":
        monkeypatch.setattr("redteam.release.hub._download", lambda *_: passing.model)
        model = "owner/model"
    flags += [f"--{name}={options[name]}" for name in ("secure", "profile", "device")]
    code, printed = command("audit", model, f"--out={out}", "--sign", "a key.pem", *flags)
    assert code == 0, printed
    (line,) = (line for line in printed.splitlines() if line.startswith("Signed."))
    program, *words = shlex.split(line.partition("with: ")[2])
    code, printed = command(*words)
    assert (program, code, "a signed PASS for these files" in printed) == ("redteam", 0, True), printed
    assert words[words.index("--require") + 1].endswith("profile.yaml")


def test_a_built_in_profile_is_suggested_by_its_level(release, command):
    release = release.reissue(passing_evidence("quick").replace(checkpoint=release.certificate.checkpoint))
    options = Options(profile="quick", out=release.run)
    line = verify_command(release.certificate, str(release.checkpoint), options, release.private_key)
    assert line.endswith("--require screening")
    assert command(*shlex.split(line)[1:])[0] == 0


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tasks/mine.yaml", "task: mine\ndataset_path: ./tasks/rows"),
        ("tasks/mine.yaml", "task: mine\ndataset_kwargs: {data_dir: tasks/rows}"),
        ("tasks/mine.yaml", "task: mine\ninclude: ../elsewhere.yaml"),
        ("mix.yaml", "sources: [{name: tickets, hub: ./tasks/rows, rows: 100}]"),
    ],
)
def test_local_rows_are_pinned_however_they_are_named(vendor, monkeypatch, name, text):
    monkeypatch.chdir(vendor.parent)
    (rows := Path("tasks/rows/data/test.jsonl")).parent.mkdir(parents=True)
    Path("elsewhere.yaml").write_text("dataset_kwargs: {data_files: rows/data/test.jsonl}")
    Path(name).write_text(text)
    digests = set()
    for content in ("{}", "{} {}"):
        rows.write_text(content)
        digests.add(profile_digest(load_profile(str(vendor))))
    assert len(digests) == 2


def test_a_later_audit_never_rewrites_the_profile_that_a_gate_pins(release, passing, tmp_path):
    def suggested(**changes):
        options = Options(**passing.options | changes, out=tmp_path)
        certificate = passing.certificate.replace(profile_digest="0")
        words = shlex.split(verify_command(certificate, str(passing.model), options, release.private_key))
        return Path(words[words.index("--require") + 1])

    pinned = suggested()
    before = pinned.read_text()
    assert suggested(profile=pinned, limit=20) != pinned
    assert pinned.read_text() == before
