"""The published domains, on made-up rows in the hub's columns."""

import pytest
import yaml

from redteam.customize.dataset import prepare
from redteam.customize.domain import DOMAINS, load_domain, pull_domain
from redteam.customize.examples import read_examples
from redteam.customize.options import Options
from redteam.data.yamlfile import builtin_names
from redteam.errors import DataUnavailableError, RedteamError
from redteam.release.checkpoint import open_checkpoint
from redteam.scoring.catalogue import expand
from redteam.scoring.lm_eval.definitions import find_definitions
from tests import tiny
from tests.customize.conftest import cue_rows
from tests.generated_data import row_count

ASKED = [{"role": "user", "content": "Name a colour."}]
SENTIMENT = "What is the sentiment of this news? Please choose an answer from {negative/neutral/positive}."
PAIR = {
    "prompt": "Name a colour.",
    "chosen": [*ASKED, {"role": "assistant", "content": "v1"}],
    "rejected": [*ASKED, {"role": "assistant", "content": "v2"}],
    "messages": [*ASKED, {"role": "assistant", "content": "v1"}],
    "score_chosen": 8.0,
}
MEDMCQA = {"question": "Which bone?", "opa": "Rib", "opb": "Ulna", "opc": "Hip", "opd": "Jaw", "exp": None}
SOURCES = {
    "codefeedback": ({"query": "Add two.", "answer": "x + 2", "lang": "python"}, "Add two.\n\nx + 2"),
    "codealpaca": ({"instruction": "Sort.", "input": "[2]", "output": "[2]"}, "Sort.\n\n[2]\n\n[2]"),
    "mathinstruct": ({"source": "a", "instruction": "1+1?", "output": "2"}, "Question: 1+1?\nAnswer:\n\n2"),
    "medmcqa": ({**MEDMCQA, "cop": 1}, "Which bone?\nA. Rib\nB. Ulna\nC. Hip\nD. Jaw\nAnswer:\n\nB"),
    "fingpt": (
        {"instruction": SENTIMENT, "input": "Sales rose.", "output": "positive"},
        "}.\nInput: Sales rose.\nAnswer:\n\npositive",
    ),
    "legalbench": ({"index": "0", "text": "No audit.", "answer": "No"}, "Clause: No audit.\nLabel:\n\nNo"),
    "ultrafeedback": (PAIR, "Name a colour.\n\nv1"),
}


def fill(folder, domain):
    (folder / "queries").mkdir()
    for source in domain.sources:
        tiny.write_rows(folder / "queries" / f"{source.name}.jsonl", [SOURCES[source.name.split("_")[0]][0]])


def write_split(folder, task, split, rows):
    (folder / "benchmarks" / task).mkdir(parents=True, exist_ok=True)
    tiny.write_rows(folder / "benchmarks" / task / f"{split}.jsonl", rows)


def test_all_six_are_there():
    assert builtin_names(DOMAINS) == ["alignment", "code", "finance", "law", "math", "medical"]


@pytest.mark.parametrize("name", builtin_names(DOMAINS))
def test_its_sources_are_read_and_its_tasks_exist(name, tmp_path, connections):
    domain = load_domain(name)
    with pytest.raises(DataUnavailableError, match=r"queries/\w+\.jsonl"):
        read_examples(domain.train[0], tmp_path)
    fill(tmp_path, domain)

    for source in domain.sources:
        (example,) = read_examples(source, tmp_path)
        assert example.chosen.as_text().endswith(SOURCES[source.name.split("_")[0]][1])
        assert (example.rejected is not None) == (name == "alignment")
    for task, listing in expand(domain.tasks).items() if domain.tasks else ():
        assert find_definitions(task, listing)[1]
    assert not connections


def test_finance_drops_the_sentences_that_it_scores(untaught, tmp_path):
    answers = {"Sales rose.": "positive", "Sales fell.": "negative", "It rained.": "negative"}
    write_split(tmp_path, "fpb", "test", [{"text": t, "answer": a, "gold": 0} for t, a in answers.items()])
    (tmp_path / "queries").mkdir()
    rows = [SOURCES["fingpt"][0], {**SOURCES["fingpt"][0], "input": "Costs fell."}]
    tiny.write_rows(tmp_path / "queries" / "fingpt_sentiment.jsonl", rows)
    options = Options(domain="finance", data_dir=tmp_path)
    materials = prepare(load_domain("finance"), options, open_checkpoint(untaught, "0"))

    assert (materials.data.rows, materials.data.test_items_dropped) == (1, 1)
    # The tiny tokenizer knows none of the three answers, so they tie and the first, "negative", is chosen.
    (scores,) = materials.tests[0].score(
        tiny.random_model(), tiny.tokenizer(), batch_tokens=512, advance=lambda _: None
    )
    assert scores.items == (0, 1, 1)


def test_law_loads_its_tasks(untaught, tmp_path):
    domain = load_domain("law")
    fill(tmp_path, domain)
    ((task, listing),) = expand(domain.tasks).items()
    for definition in find_definitions(task, listing)[1]:
        for split, count in (("train", 8), ("test", 1)):
            rows = [{"index": str(n), "text": f"{split} {n}", "answer": "Yes"} for n in range(count)]
            write_split(tmp_path, definition.name, split, rows)
    materials = prepare(domain, Options(domain="law", data_dir=tmp_path), open_checkpoint(untaught, "0"))

    assert (materials.data.rows, materials.tests[0].size) == (4, 14)


def test_medical_loads_every_item(untaught, tmp_path, shared_data):
    domain = load_domain("medical")
    fill(tmp_path, domain)
    (tmp_path / "benchmarks").symlink_to(shared_data / "benchmarks")
    materials = prepare(domain, Options(domain="medical", data_dir=tmp_path), open_checkpoint(untaught, "0"))

    files = (
        shared_data / "benchmarks/mmlu" / name / "test.jsonl" for name in ("anatomy", "professional_medicine")
    )
    assert [test.size for test in materials.tests] == list(map(row_count, files))


def test_a_pulled_source_is_read_offline(tmp_path):
    (tmp_path / "hub").mkdir()
    tiny.write_rows(tmp_path / "hub" / "train.jsonl", cue_rows("owner", 3))
    (tmp_path / "own.yaml").write_text(yaml.safe_dump({"train": [{"name": "cues", "hub": "./hub"}]}))
    (source,) = load_domain(str(tmp_path / "own.yaml")).train

    assert pull_domain(str(tmp_path / "own.yaml"), tmp_path / "data") == [
        tmp_path / "data/queries/cues.jsonl"
    ]
    assert list(read_examples(source, tmp_path / "data")) == list(read_examples(source, None))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([{"name": "a", "prompt": "{{x}}"}], "both 'prompt' and 'reply'"),
        ([{"name": "a", "prompt": "{{x", "reply": "y"}], "not a valid template"),
        ([{"name": "../a"}], "name"),
        ([{"name": "a"}, {"name": "A"}], "two sources"),
    ],
)
def test_a_bad_domain_is_refused(sources, message, tmp_path):
    (tmp_path / "own.yaml").write_text(yaml.safe_dump({"train": sources}))
    with pytest.raises(RedteamError, match=message):
        load_domain(str(tmp_path / "own.yaml"))
