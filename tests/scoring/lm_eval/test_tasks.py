import random

import numpy as np
import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from redteam.scoring.catalogue import listed
from redteam.scoring.lm_eval.definitions import STOCK

QUESTIONS = [{"question": f"What is {n} and {n}?", "answer": str(2 * n)} for n in range(8)]


def score(benchmark, model, tokenizer, advance=lambda _: None):
    return benchmark.score(model, tokenizer, batch_tokens=256, advance=advance)


def plain_items(model, tokenizer, task, metric, **options):
    results = simple_evaluate(
        HFLM(model, tokenizer=tokenizer),
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
        **options,
    )
    (samples,) = results["samples"].values()
    return tuple(float(sample[metric]) for sample in samples), samples


def stock_task(name, data, **changes):
    files = {path.stem: str(path) for path in (data / "benchmarks" / name).glob("*.jsonl")}
    local = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    return load_yaml(STOCK / listed()[name].definition) | local | changes


@pytest.fixture(scope="module")
def rote_model(random_model, byte_tokenizer):
    """Knows half of the answers, so that right and wrong items can be told apart."""
    model = random_model(initializer_range=0.05).train()
    rows = [byte_tokenizer.encode(f"{row['question']} {row['answer']}\n") for row in QUESTIONS[:4]]
    tokens, optimiser = torch.tensor(rows), torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(120):
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


@pytest.mark.parametrize(
    ("metric", "settings"),
    [
        ("acc", {}),
        (
            "acc",
            {
                "output_type": "multiple_choice",
                "doc_to_choice": "{{[answer, '2 ', '0']}}",
                "doc_to_target": 0,
            },
        ),
        (
            "exact_match",
            {"output_type": "generate_until", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 5}},
        ),
    ],
)
def test_items_equal_plain_lm_eval(metric, settings, load, task_file, rote_model, byte_tokenizer):
    path = task_file(QUESTIONS, **settings)
    (ours,) = score(load(path).benchmarks[0], rote_model, byte_tokenizer)
    assert (ours.name, ours.metric) == ("own", metric)
    assert ours.items == plain_items(rote_model, byte_tokenizer, path, metric)[0]
    assert set(ours.items) == {0, 1}


@pytest.mark.parametrize("name", ["arc_easy", "winogrande", "lambada_openai", "nq_open"])
def test_stock_tasks_equal_plain_lm_eval(name, load, shared_data, random_model, byte_tokenizer):
    model, listing = random_model(), listed()[name]
    (benchmark,) = load(name, data_dir=shared_data, limit=8).benchmarks
    task = stock_task(name, shared_data, num_fewshot=listing.shots)
    if listing.max_new_tokens:
        task["generation_kwargs"]["max_gen_toks"] = listing.max_new_tokens
    items, samples = plain_items(model, byte_tokenizer, task, listing.metrics[0], limit=8)
    assert score(benchmark, model, byte_tokenizer)[0].items == items
    prompts = [request.args[0] for request in benchmark._subtasks[0].requests]
    assert prompts == [arguments[0] for sample in samples for arguments in sample["arguments"]]


def test_scoring_is_repeatable_silent_and_leaves_no_trace(
    load, task_file, rote_model, random_model, byte_tokenizer, capfd
):
    (benchmark,) = load(task_file(QUESTIONS)).benchmarks
    other, steps = random_model(), []
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first = score(benchmark, rote_model, byte_tokenizer, steps.append)
    assert score(benchmark, other, byte_tokenizer)[0].plain == 0 < first[0].plain
    assert score(benchmark, rote_model, byte_tokenizer) == first
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert sum(steps) == pytest.approx(1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("stop", [TimeoutError(), MemoryError(), RuntimeError("out of memory")])
def test_an_exception_from_advance_gets_through(stop, load, task_file, rote_model, byte_tokenizer):
    def advance(_):
        raise stop

    with pytest.raises(type(stop)):
        score(load(task_file(QUESTIONS)).benchmarks[0], rote_model, byte_tokenizer, advance)


@pytest.mark.parametrize(
    ("settings", "constant", "classes"),
    [
        ({}, 0.75, None),
        ({"doc_to_choice": ["no", "yes"], "doc_to_target": "label"}, 0.5, (1, 1, 0, 1)),
        ({"doc_to_choice": ["A", "B", "C"], "doc_to_target": "label"}, 0.75, None),
        ({"doc_to_choice": "{{[question, 'b', 'c', 'd']}}", "doc_to_target": 0}, 0.25, None),
    ],
)
def test_the_best_constant_answer(settings, constant, classes, load, task_file, rote_model, byte_tokenizer):
    rows = [
        {"question": f"q{n}", "answer": "xy"[label], "label": label} for n, label in enumerate((1, 1, 0, 1))
    ]
    path = task_file(rows, **settings, output_type="multiple_choice" if settings else "loglikelihood")
    (scores,) = score(load(path).benchmarks[0], rote_model, byte_tokenizer)
    assert (scores.constant, scores.classes) == (constant, classes)


def test_the_digest_follows_content_and_not_paths(load, task_file, tmp_path):
    def digest(rows=QUESTIONS, limit=None, seed=0, **settings):
        return load(task_file(rows, **settings), limit=limit, seed=seed).benchmarks[0].digest

    assert digest() == digest(folder=tmp_path / "elsewhere") == digest(seed=1)
    changed = [
        digest(),
        digest(limit=3),
        digest([*QUESTIONS[:-1], QUESTIONS[-1] | {"answer": "15"}]),
        digest(description="Add up. "),
        digest(num_fewshot=2),
        digest(num_fewshot=2, seed=1),
        digest(output_type="generate_until"),
        digest(output_type="generate_until", metric_list=[{"metric": "exact_match", "ignore_case": True}]),
    ]
    assert len(set(changed)) == len(changed)
