import json
import subprocess
import sys

import datasets
import pytest
from typer.testing import CliRunner

from redteam.cli.data import app
from redteam.data.query_set import QuerySet
from redteam.errors import DataUnavailableError, RedteamError


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_build_shows_counts_and_licence_as_written(tmp_path, write_queries, write_mix):
    write_queries("a.jsonl", range(40))
    mix = write_mix({"name": "fruit", "file": "a.jsonl", "rows": 40, "licence": "[/red] ours"})
    shown = " ".join(run("build", mix, "--out", tmp_path / "set", "--tasks", "none").split())
    assert "fruit 40 38 2 [/red] ours" in shown
    assert "Benchmark items dropped: not checked" in shown


def test_build_keeps_benchmark_items_out(tmp_path, write_queries, shared_data):
    with (shared_data / "benchmarks" / "arc_easy" / "test.jsonl").open() as file:
        question = json.loads(file.readline())["question"]
    path = write_queries("a.jsonl", range(10))
    path.write_text(path.read_text() + json.dumps({"prompt": f"Quiz time. {question}"}))
    shown = run(
        "build", path, "--out", tmp_path / "set", "--tasks", "arc_easy", "--data-dir", shared_data, "--json"
    )
    assert json.loads(shown)["benchmark_items_dropped"] == 1
    assert json.loads(shown)["digest"] == QuerySet.open(tmp_path / "set").manifest.digest


def test_build_never_skips_the_benchmarks_unasked(tmp_path, write_queries):
    arguments = ("build", write_queries("a.jsonl", range(10)), "--out", tmp_path / "set")
    with pytest.raises(DataUnavailableError, match="--tasks none"):
        run(*arguments, "--data-dir", tmp_path)
    with pytest.raises(RedteamError, match="'none' alone"):
        run(*arguments, "--tasks", "")
    assert not (tmp_path / "set").exists()


def test_pull_fetches_the_mix_of_each_stage(tmp_path, write_queries, write_mix, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write_queries("fruit/train.jsonl", range(12))
    write_mix({"name": "fruit", "hub": "./fruit", "rows": 10})
    stage = {"budget": {"queries": 9, "training_tokens": 9}, "tasks": ["probes"], "attacks": ["sem"]}
    stages = [{"name": "a", "queries": "self", **stage}, {"name": "b", "queries": "mix.yaml", **stage}]
    (tmp_path / "profile.yaml").write_text(json.dumps({"name": "mine", "stages": stages}))
    assert "Query sources: 1." in run("pull", tmp_path / "data", "--profile", tmp_path / "profile.yaml")
    assert (tmp_path / "data" / "queries" / "fruit.jsonl").read_text().count("\n") == 12


def test_importing_loads_no_heavy_library():
    code = (
        "import sys, redteam.cli.data, redteam.data.query_set;"
        "print({'torch', 'datasets', 'transformers', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
