"""Whatever a user calls things, no command passes on a character that acts, and real names still show."""

import csv
import io
import json
import shutil
from xml.etree import ElementTree

import pytest
import yaml
from rich.console import Console

from redteam.cli.app import run
from redteam.cli.output import working
from redteam.escaping import printable
from redteam.render.terminal.widgets import ConsoleObserver
from tests import tiny

NAME = "é模\x1b[2J\x9b\u202e\nFORGED[red]"
SPELT = r"é模\x1b[2J\x9b\u202e\nFORGED[red]"
AUDIT = "--profile @.yaml --device cpu"
STUDY = f"{AUDIT} --samples 4 --max-tokens 8 --run-dir @run"


def assert_inert(text):
    assert text.replace("\n", "").isprintable()
    assert "\nFORGED" not in text.replace(" ", "")


@pytest.fixture(scope="module")
def folder(learned, tmp_path_factory):
    """A model, a profile, a task, queries and a mix, all with that name."""
    folder = tmp_path_factory.mktemp("names")
    shutil.copytree(learned, folder / NAME)
    profile = yaml.safe_load(tiny.write_profile(folder / "p", attacks=["skip"], limit=40).read_text())
    queries = shutil.copy(profile["stages"][0]["queries"], folder / f"{NAME}.jsonl")
    profile["stages"][0]["queries"] = queries.name
    (folder / f"{NAME}.yaml").write_text(yaml.safe_dump(profile | {"name": NAME}))
    source = {"name": "own", "file": queries.name, "rows": 40, "licence": NAME}
    (folder / "mix.yaml").write_text(yaml.safe_dump({"sources": [source]}))
    shutil.copy(folder / "p" / "owner.yaml", folder / f"{NAME}t.yaml")
    return folder


@pytest.fixture
def check(folder, monkeypatch, capsys):
    """Run a command in which @ stands for the name."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("COLUMNS", "200")

    def call(command, code=0):
        assert run([word.replace("@", NAME) for word in command.split()]) == code, capsys.readouterr()
        printed = "".join(capsys.readouterr())
        assert_inert(printed)
        assert SPELT in printed

    return call


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("inspect @ --secure 0", 0),
        ("inspect @ --secure @", 2),
        ("inspect @absent", 2),
        ("@", 2),
        (f"audit @ --secure 0 {AUDIT} --dry-run", 0),
        (f"audit @ --secure 0 {AUDIT} --attacks @", 2),
        ("partition @ --scheme taylor-mlp --calibration @.jsonl --held-out-tokens 64 --out @t", 0),
        ("data build mix.yaml --tasks none --out @set", 0),
        ("data pull @data --profile @.yaml", 0),
        ("data authors --count 5 --out @authors.jsonl", 0),
        (f"plan @ {STUDY} --confirm --max-secured 1KB --out @plan", 1),
        (
            "customize @ --secure 0 --train @.jsonl --tasks @t.yaml --rows 8 --epochs 1 --limit 8 --out @c",
            0,
        ),
    ],
)
def test_a_command_spells_the_name_out(command, code, check):
    check(command, code)


def test_so_does_every_step_of_a_release(check):
    check("keygen @.key")
    check(f"audit @ --secure 3 {AUDIT} --out @run --sign @.key", 1)
    check("sign @run --key @.key")
    check("verify @run --key @.pub --checkpoint @absent", 2)
    check("report @run")
    check("report @run --out @.md")


def test_so_do_a_sweep_and_its_files(check, folder):
    check("partition @ --secure 3 --out =@")
    check(f"sweep @ --scheme =@ {STUDY} --out @sweep")
    results = folder / f"{NAME}sweep" / "schemes"
    (row,) = csv.DictReader((results / "sweep.csv").read_text().splitlines())
    assert row["label"] == f"'={SPELT}"
    ElementTree.parse(results / "delta-adr.svg")
    assert SPELT in (results / "delta-adr.svg").read_text()


def test_json_keeps_the_name_exact(folder, capsys):
    assert run(["inspect", str(folder / NAME), "--secure", "0", "--json"]) == 0
    printed = capsys.readouterr().out
    assert_inert(printed)
    assert json.loads(printed)["checkpoint"] == NAME


def test_progress_tracebacks_and_what_a_plug_in_prints_are_inert(capsys, monkeypatch):
    screen = io.StringIO()
    observer = ConsoleObserver(Console(file=screen, force_terminal=True, width=200))
    observer.note(NAME)
    with observer.task(f"task {NAME}") as advance:
        advance(1)
    assert screen.getvalue().startswith(f"{SPELT}\n")
    assert f"task {SPELT}" in screen.getvalue()

    with working():
        print("one\x1b[2J", "two\u202e", sep="\n")
    assert capsys.readouterr() == ("", "one\\x1b[2J\ntwo\\u202e\n")

    monkeypatch.setenv("REDTEAM_DEBUG", "1")
    assert run(["report", "\x1b[2J"]) == 2
    assert_inert(said := capsys.readouterr().err)
    assert said.startswith("Traceback")


@pytest.mark.parametrize(
    "name",
    ["café", "e\u0301", "模型\u3000一", "نموذج", "می\u200cشود", "👩\u200d🔬", "❤\ufe0f", "\U0001fae8"],
)
def test_real_names_are_untouched(name):
    assert printable(name) == name


@pytest.mark.parametrize(
    "hidden", "\0\t\r\x7f\x85\xad\u061c\u200b\u200f\u2028\u202a\u2066\ufeff\udc80\U000e0041"
)
def test_what_acts_or_hides_is_spelt_out(hidden):
    assert printable(f"模{hidden}型") == f"模{ascii(hidden)[1:-1]}型"


def test_a_joiner_cannot_hide_in_an_ascii_name():
    assert printable("se\u200dm") == r"se\u200dm"
