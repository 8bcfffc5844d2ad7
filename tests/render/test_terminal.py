import io

import pytest
from rich.console import Console

from redteam import Certificate, progress
from redteam.release.identity import Inspection, LeakScan
from redteam.render.terminal.certificate import certificate_report
from redteam.render.terminal.checkpoint import inspection_report
from redteam.render.terminal.widgets import ConsoleObserver
from tests.releases import KEPT
from tests.render.certificates import EVERY, METHODS, example, kept


def printed(certificate):
    console = Console(file=io.StringIO(), width=80)
    console.print(certificate_report(certificate))
    return console.file.getvalue()


@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.stem)
def test_a_real_report_loses_nothing_at_80_columns(path):
    certificate = Certificate.read(path)
    text = printed(certificate)
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text
    assert certificate.verdict.upper() in text.splitlines()[0]
    assert f"{certificate.delta_adr.estimate:+.1f}" in text
    assert all(b.name in text for stage in certificate.stages for b in stage.benchmarks)
    assert ("only a screen" in text) == (certificate.verdict == "pass")


@pytest.mark.parametrize("name", EVERY)
def test_no_kind_of_result_is_cut_off(name):
    text = printed(example(name))
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text


def test_the_strip_shows_the_partition_and_names_stay_text():
    certificate = kept("pass-both-ends")
    text = printed(certificate.replace(checkpoint=certificate.checkpoint.replace(name="[/red]model")))
    assert f"embeddings █  0 ████{'·' * 22}████ 29  █ head" in text
    assert "[/red]model" in text


def test_a_panel_keeps_each_row_and_each_interval_on_one_line():
    lines = printed(example("metric-over")).splitlines()
    for method in METHODS:
        assert any(line.startswith(f"{method} ") for line in lines)
    first = next(number for number, line in enumerate(lines) if line.startswith("LOSS"))
    assert lines[first].split() == ["LOSS", "0.880", "0.400", "–", "0.800"]
    assert " ".join(lines[first + 1].split()) == "0.850 to 0.910 0.370 to 0.430 0.770 to 0.830"
    assert any("0.450 (0.250 to 0.650)  -12.2 (-13.8 to -10.8)" in line for line in lines)


def test_a_roc_curve_rises_from_the_bottom_left_to_the_top_right():
    lines = printed(example("metric-over")).splitlines()
    top = next(number for number, line in enumerate(lines) if line.startswith("1 │"))
    rows = [line[3:29] for line in lines[top : top + 7]]
    starts = [len(row) - len(row.lstrip()) for row in rows]
    assert starts == sorted(starts, reverse=True)
    assert starts[0] > 10
    assert starts[-1] == 0
    assert rows[0][-1] != " "


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(terminal, monkeypatch):
    monkeypatch.setattr("redteam.render.terminal.widgets.LINE_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=terminal, width=80)
    with progress.observed(ConsoleObserver(console)), progress.task("Work") as advance:
        advance(0.25)
        advance(0.25)
    text = console.file.getvalue()
    assert all(part in text for part in ("Work", "50%", "left"))
    assert ("\x1b" in text) == terminal


def test_an_inspection_shows_noise_and_taylor_mlp_and_no_escapes():
    inspection = Inspection(
        checkpoint="model\x1b[2J",
        model_type="llama",
        shipped_dtype="float32",
        partition=example("disguised").partition,
        leak_scan=LeakScan(),
    )
    console = Console(file=io.StringIO(), width=200)
    console.print(inspection_report(inspection))
    for phrase in ("Laplace noise of scale 0.5", "Taylor coefficients of order 8", r"model\x1b[2J"):
        assert phrase in console.file.getvalue()
