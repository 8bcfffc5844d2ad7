import json
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from redteam.cli.app import run
from redteam.customize import variants
from redteam.customize.compare import customize
from redteam.customize.result import Customization
from redteam.errors import RedteamError
from redteam.progress import Observer
from redteam.records import file_digest
from tests import tiny
from tests.customize.conftest import QUICK, cue_pairs


class Tasks(Observer):
    def __init__(self):
        self.labels = []

    @contextmanager
    def task(self, label):
        self.labels.append(label)
        yield lambda _: None


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("customize")


def flags(options):
    return [text for name, value in options.items() for text in (f"--{name.replace('_', '-')}", str(value))]


def test_public_parts_gain_and_secured_ones_stay_as_they_were(untaught, cues, out, connections):
    files = {path: file_digest(path) for path in untaught.iterdir()}
    result = customize(untaught, secure="1", out=out, **cues)

    assert result.public_gain.low > 10
    assert result.open_gain.low > 10
    assert result.kept.estimate == pytest.approx(
        100 * result.public_gain.estimate / result.open_gain.estimate
    )
    assert 3 * result.public_training.trained_parameters == 2 * result.open_training.trained_parameters
    assert result.secured.tensors == len(result.partition.tensors)
    assert any("pass gradients back" in note for note in result.notes)
    written = (out / "customization.json").read_text()
    assert Customization.model_validate_json(written) == result
    assert "owner" not in written
    assert files == {path: file_digest(path) for path in untaught.iterdir()}
    assert not connections


def test_another_spec_reuses_the_untuned_and_open_results(untaught, cues, out):
    first, watch = customize(untaught, secure="1", out=out, **cues), Tasks()
    second = customize(untaught, secure="bottom:2", out=out, observer=watch, **cues)

    assert watch.labels == ["Tuning the public parts", "Scoring the public-only model"]
    assert (second.untuned, second.fully_open) == (first.untuned, first.fully_open)
    assert second.secured.released != first.secured.released
    assert not second.notes


def test_other_settings_are_not_served_stored_results(untaught, cues, out):
    customize(untaught, secure="all", out=out, **cues)
    watch = Tasks()
    result = customize(untaught, secure="all", out=out, observer=watch, **cues | {"rows": 8})

    assert "Tuning the fully open model" in watch.labels
    assert "Scoring the untuned model" not in watch.labels
    assert (result.public_training, result.public_only) == (None, result.untuned)
    assert result.open_training.steps == 1


def test_logit_noise_costs_the_customer(untaught, cues, out):
    quiet = customize(untaught, secure="head", out=out, **cues)
    noisy = customize(untaught, secure="head,noise:20", out=out, **cues)

    assert quiet.cost.estimate == 0  # LoRA never touches the head, so the two tunings are the same
    assert noisy.cost.low > 30
    assert any("logit noise" in note for note in noisy.notes)


def test_a_changed_secured_weight_gives_no_result(untaught, cues, tmp_path, monkeypatch):
    tune = variants.tune

    def careless(model, *arguments):
        weight = model.get_parameter("model.layers.1.input_layernorm.weight")
        weight.data[0] = torch.nextafter(weight.data[0], torch.tensor(2.0))
        return tune(model, *arguments)

    monkeypatch.setattr(variants, "tune", careless)
    with pytest.raises(RedteamError, match=r"altered 1 secured tensor.*layers\.1\.input_layernorm"):
        customize(untaught, secure="1", out=tmp_path / "out", save=tmp_path / "save", **cues | {"rows": 8})
    assert not (tmp_path / "save").exists()
    assert not (tmp_path / "out" / "customization.json").exists()


def test_simpo_raises_held_out_preference_accuracy(untaught, tmp_path, capsys, connections):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", cue_pairs("owner", 64))
    test = tiny.write_rows(tmp_path / "test.jsonl", cue_pairs("home", 60))
    options = {"train": pairs, "test": test, "template": "plain", "out": tmp_path / "out", **QUICK}
    command = ["customize", str(untaught), "--secure", "bottom:1", *flags(options)]

    assert run([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["recipe"]["simpo"] == {"beta": 2, "gamma": 1}
    assert result["public_gain"]["low"] > 0
    assert run(command) == 0
    report = capsys.readouterr().out
    assert "not MT-Bench" in " ".join(report.split())
    assert "bit-identical" in report
    assert max(map(len, report.splitlines())) <= 80
    assert not connections


def test_saved_full_tuning_holds_no_secured_tensor_nor_the_table_that_it_shares(cues, tmp_path):
    model = tiny.save(tiny.random_model(num_hidden_layers=7, tie_word_embeddings=True), tmp_path / "model")
    options = cues | {"rows": 8, "limit": 4, "method": "full"}
    result = customize(model, secure="sap", out=tmp_path / "out", save=tmp_path / "save", **options)

    saved = load_file(tmp_path / "save" / "tuned.safetensors")
    assert {name.split(".")[2] for name in saved} == set("012345")
    assert result.secured.tensors == len(result.partition.tensors) + 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": None}, "say what to tune on"),
        ({"train": "absent.jsonl"}, "absent.jsonl does not exist"),
        ({"tasks": None}, "with --tasks"),
        ({"domain": "maths"}, "Did you mean 'math'"),
        ({"method": "dora"}, "method"),
        ({"method": "full", "rank": 4}, "has no adapters"),
        ({"max_tokens": 2}, "Raise --max-tokens"),
        ({"memory": 0.1}, "--method qlora"),
        ({"tasks": "humaneval"}, "--allow-code-exec"),
        ({"secure": "all", "save": "tuned"}, "nothing public to tune"),
        ({"out": "taken"}, "no result of this redteam"),
        ({"save": "taken"}, "already holds something"),
        ({"learning_rate": 1e30, "rows": 32}, "diverged"),
    ],
)
def test_bad_input_exits_2(untaught, cues, tmp_path, capsys, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "customization.json").write_text("mine")
    options = {name: value for name, value in ({"secure": "1"} | cues | changes).items() if value}

    assert run(["customize", str(untaught), *flags(options)]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "taken" / "customization.json").read_text() == "mine"


def test_the_record_and_its_report_need_no_torch():
    code = "import sys, redteam.render.customization, redteam.cli.commands; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
