"""The CI recipes are linted, and their shell steps are run as each service would run them."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from packaging.requirements import Requirement

from redteam.certificate.assurance import latest_edition
from tests import releases

ROOT = Path(__file__).parents[2]
TOOLS = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
WORKFLOW = yaml.safe_load((ROOT / "ci" / "github-workflow.yml").read_text())
(JOB,) = yaml.safe_load((ROOT / "ci" / "gitlab-ci.yml").read_text()).values()
SOURCE = ("redteam", "attacks", "audits", "datasets_cfg", "ci")
SOURCE_FILES = ("action.yml", "pyproject.toml", "constraints.txt", "README.md", "LICENSE")


def link_distributions(names, folder):
    """Offer pip these installed packages and their dependencies alone, so that no index is needed."""
    for name in names:
        found = distribution(name)
        tops = {file.parts[0] for file in found.files} - {"..", "__pycache__"}
        fresh = [top for top in tops if not (folder / top).exists()]
        for top in fresh:
            (folder / top).symlink_to(found.locate_file(top))
        needed = [Requirement(line) for line in found.requires or ()] if fresh else []
        link_distributions(
            [r.name for r in needed if not r.marker or r.marker.evaluate({"extra": ""})], folder
        )


def shell(script, folder, environment):
    arguments = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
    return subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True)


def run_step(step, inputs, folder, environment):
    values = {name: spec.get("default", "") for name, spec in ACTION["inputs"].items()} | inputs
    given = {
        name: values[re.fullmatch(r"\${{ inputs\.(\w+) }}", text)[1]] for name, text in step["env"].items()
    }
    return shell(step["run"], folder, environment | given)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """The environment of a runner on which the action's first step has installed redteam."""
    home = tmp_path_factory.mktemp("a runner")
    source, packages = home / "source", home / "packages"
    for name in SOURCE:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in SOURCE_FILES:
        shutil.copy(ROOT / name, source)
    packages.mkdir()
    wanted = re.findall(r"^\w[\w-]*", (ROOT / "ci" / "requirements.txt").read_text(), re.MULTILINE)
    link_distributions([*wanted, "setuptools"], packages)
    environment = {
        "PATH": TOOLS,
        "PYTHONPATH": str(packages),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards
        "GITHUB_ACTION_PATH": str(source),
        "RUNNER_TEMP": str(home),
    }
    done = run_step(ACTION["runs"]["steps"][0], {}, home, environment)
    assert done.returncode == 0, done.stderr
    assert "No module named" in shell("redteam/bin/python -c 'import torch'", home, environment).stderr
    return environment


@pytest.fixture
def release(tmp_path):
    return releases.write_release(tmp_path, releases.passing_evidence("standard"))


@pytest.fixture
def action(runner, release, tmp_path):
    """Run the action's last step with the example workflow's inputs."""
    (inputs,) = (s["with"] for s in WORKFLOW["jobs"]["gate"]["steps"] if s["uses"].startswith("./"))
    inputs = inputs | {"key": release.public_key.read_text()}
    environment = runner | {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    return lambda **changes: run_step(ACTION["runs"]["steps"][-1], inputs | changes, tmp_path, environment)


def test_the_action_passes_an_intact_release(action, tmp_path):
    done = action()
    assert done.returncode == 0, done.stdout + done.stderr
    reports, summary = tmp_path / "redteam-reports", (tmp_path / "summary").read_text()
    assert summary.startswith("# Release gate: passed")
    assert (reports / "report.md").read_text() in summary
    assert json.loads((reports / "report.sarif").read_text())["version"] == "2.1.0"
    assert "<html" in (reports / "report.html").read_text()


def test_the_action_pins_a_profile_and_an_edition(action, tmp_path):
    shutil.copy(ROOT / "audits" / "standard.yaml", tmp_path / "my profile.yaml")
    done = action(require="my profile.yaml", min_edition=str(latest_edition() + 1))
    assert (done.returncode, "1 problem" in done.stdout, "old-edition" in done.stdout) == (3, True, True)
    shutil.copy(ROOT / "audits" / "quick.yaml", tmp_path / "my profile.yaml")
    done = action(require="my profile.yaml")
    assert (done.returncode, "wrong-profile" in done.stdout) == (3, True)


def test_the_actions_inputs_stay_text(action, tmp_path):
    done = action(certificate="--help $(touch ran) `touch ran`", reports="-my reports")
    assert done.returncode == 2
    assert "REFUSED" in (tmp_path / "-my reports" / "summary.md").read_text()
    assert not (tmp_path / "ran").exists()
    assert not any("${{" in step["run"] for step in ACTION["runs"]["steps"])


def test_the_action_never_passes_without_files_that_may_ship(action, release, tmp_path):
    done = action(checkpoint="")
    assert (done.returncode, "REDTEAM_CHECKPOINT is empty" in done.stderr) == (2, True)
    done = action(checkpoint=str(release.as_whole_model()))
    assert (done.returncode, "must not ship" in done.stdout) == (3, True)
    assert (tmp_path / "summary").read_text().startswith("# Release gate: REFUSED")


def test_the_gitlab_job_refuses_a_tampered_release(runner, release, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / JOB["variables"]["REDTEAM_SOURCE"]).symlink_to(runner["GITHUB_ACTION_PATH"])
    settings = {
        "REDTEAM_VENV": f"{runner['RUNNER_TEMP']}/redteam",
        "REDTEAM_PUBLIC_KEY": str(release.public_key),
    }
    (release.checkpoint / "public" / "model.safetensors").write_text("other weights")
    script = "\n".join([*JOB["before_script"], *JOB["script"]])
    # The action has filled this environment with the same script, so pip's commands are only printed here.
    done = shell(script, tmp_path, runner | JOB["variables"] | settings | {"REDTEAM_PYTHON": "echo"})
    assert f"--python {settings['REDTEAM_VENV']}/bin/python install" in done.stdout
    assert done.returncode == 1, done.stderr
    summary = (tmp_path / "redteam-reports" / "summary.md").read_text()
    assert summary.startswith("# Release gate: REFUSED")
    assert "file-changed: model.safetensors" in summary
    assert ElementTree.parse(tmp_path / JOB["artifacts"]["reports"]["junit"]).find(".//testcase") is not None


@pytest.mark.parametrize(
    ("schema", "file"),
    [
        ("github-actions", "action.yml"),
        ("github-workflows", "ci/github-workflow.yml"),
        ("gitlab-ci", "ci/gitlab-ci.yml"),
    ],
)
def test_a_recipe_follows_its_services_schema(schema, file):
    from check_jsonschema import main

    assert main(["--builtin-schema", f"vendor.{schema}", str(ROOT / file)], standalone_mode=False) == 0


@pytest.mark.parametrize("tool", ["shellcheck", "actionlint"])
def test_a_linter_finds_nothing(tool, tmp_path):
    if not shutil.which(tool, path=TOOLS):
        pytest.skip(f"needs the {tool} command")
    for folder in (".git", ".github/workflows", "tools/redteam"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "ci" / "github-workflow.yml", tmp_path / ".github/workflows")
    shutil.copy(ROOT / "action.yml", tmp_path / "tools/redteam")
    scripts = sorted((ROOT / "ci").glob("*.sh")) if tool == "shellcheck" else []
    done = subprocess.run([tool, *scripts], cwd=tmp_path, env={"PATH": TOOLS}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
