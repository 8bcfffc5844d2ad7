import json
import shutil

import pytest

from redteam.certificate import assurance
from redteam.cli.app import run
from tests import releases


@pytest.fixture(scope="session")
def standard_pass():
    return releases.passing_evidence("standard")


@pytest.fixture
def release(standard_pass, tmp_path, monkeypatch):
    monkeypatch.delenv("REDTEAM_KEY_PASSPHRASE", raising=False)
    return releases.write_release(tmp_path, standard_pass)


@pytest.fixture
def audits(tmp_path, monkeypatch):
    """A copy of the built-in profiles and their editions, installed in their place."""
    folder = shutil.copytree(assurance.FOLDER.parent, tmp_path / "audits")
    monkeypatch.setattr(assurance, "FOLDER", folder / "editions")
    monkeypatch.setattr("redteam.certificate.profile.files", lambda _: folder)
    return folder


@pytest.fixture
def command(capsys):
    """Run `redteam ...`, for its exit code and all that it printed."""

    def invoke(*arguments):
        code = run([str(argument) for argument in arguments])
        return code, "".join(capsys.readouterr())

    return invoke


@pytest.fixture
def gate(release, command):
    """Verify the release, for the exit code and the messages under each problem's code."""

    def verify(*options, certificate=release.file, key=release.public_key, checkpoint=release.checkpoint):
        signature = ("--key", key) if key else ("--allow-unsigned",)
        files = ("--checkpoint", checkpoint) if checkpoint else ()
        code, printed = command("verify", certificate, *signature, *files, *options, "--json")
        assert code != 2, printed
        problems = {}
        for problem in json.loads(printed)["problems"]:
            problems[problem["code"]] = f"{problems.get(problem['code'], '')} {problem['message']}"
        return code, problems

    return verify
