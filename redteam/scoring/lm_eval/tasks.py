"""Turn a definition and its rows into an lm-eval task, with the protocol's settings.

HumanEval and MBPP are judged in our sandbox. SQuADv2 is scored here item by item, since lm-eval downloads its
metric and only totals it.
"""

import ast
import inspect
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import lm_eval.api.metrics  # noqa: F401 - fills the registry
from lm_eval.api.registry import metric_registry
from lm_eval.api.task import ConfigurableTask

from redteam.errors import RedteamError
from redteam.scoring.catalogue import Listing
from redteam.scoring.lm_eval.definitions import Definition
from redteam.scoring.lm_eval.rows import is_local, load_rows, rows_folder, split_names
from redteam.scoring.sandbox import runs_to_end

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
METRIC = "pass@1"
_STRIP = [{"name": "strip", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}]


def load_task(definition: Definition, listing: Listing, data_dir: Path | None) -> Any:
    config = task_config(definition, listing)
    if data_dir and not listing.definition and not is_local(config):
        # No protocol fixes the split of an unlisted task, and a data folder often holds only its validation.
        present = {path.stem for path in rows_folder(definition, config, data_dir).glob("*.jsonl")}
        if config.get("test_split") not in present and config.get("validation_split") in present:
            config["test_split"] = None
    return build_task(config, load_rows(definition, config, data_dir))


def no_item_metric(task: str) -> RedteamError:
    return RedteamError(
        f"The task {task} has no per-item score from 0 to 1 (perplexity and corpus-level metrics are not), "
        "so it can't enter ADR. Choose a task scored by accuracy or exact match."
    )


def task_config(definition: Definition, listing: Listing) -> dict[str, Any]:
    config = definition.config(functions=False)
    if config.get("output_type") == "loglikelihood_rolling":
        raise no_item_metric(definition.name)
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        raise RedteamError(f"The task {definition.name} needs images or audio. Choose a text task.")
    if listing.runs_code:
        config = sandboxed(config)
    elif config.get("unsafe_code"):
        raise RedteamError(
            f"The task {definition.name} would run model-written code outside the sandbox. "
            "Use humaneval or mbpp, with --allow-code-exec."
        )
    else:
        config = definition.config(functions=True)
    if listing.shots is not None:
        config["num_fewshot"] = listing.shots
    if listing.filter == "strip":
        config["filter_list"] = _STRIP
    if definition.name == "squadv2":
        config = answerable_squad(config)
    if "class" in config:
        config.setdefault("dataset_path", config["class"].DATASET_PATH)
        config.setdefault("dataset_name", config["class"].DATASET_NAME)
    return config


def build_task(config: Mapping[str, Any], rows: Mapping[str, Any]) -> Any:
    settings = {key: value for key, value in config.items() if key not in ("tag", "group", "task_list")}
    scored, examples = split_names(config)
    if scored is not None:
        if not len(rows[scored]):
            raise RedteamError(f"The task {config['task']} has no items in its split '{scored}'.")
        for key in ("training_split", "validation_split"):
            if settings.get(key) not in rows:
                settings[key] = None
        if not config.get("num_fewshot"):
            settings |= {"fewshot_split": None, "fewshot_config": {"samples": []}}
        elif examples and list(rows) == [config.get("test_split")]:
            # Only when this is spelt out does lm-eval keep an item out of its own examples.
            settings["fewshot_split"] = scored
    if settings.get("metric_list") and not settings.get("process_results"):
        # lm-eval would fetch any other metric from the hub.
        settings["metric_list"] = [entry for entry in settings["metric_list"] if _is_built_in(entry)]

    def download(task: Any, *_: object, **__: object) -> None:
        task.dataset = rows

    base = settings.get("class", ConfigurableTask)
    if base is ConfigurableTask:
        settings.pop("class", None)
    task_class = type(base.__name__, (base,), {"download": download})
    task = task_class(config=settings) if "config" in inspect.signature(base).parameters else task_class()
    task.config.task = config["task"]
    task.config.num_fewshot = config.get("num_fewshot") or task.config.num_fewshot or 0
    return task


def _is_built_in(entry: Mapping[str, Any]) -> bool:
    return callable(entry["metric"]) or (entry["metric"] in metric_registry and not entry.get("hf_evaluate"))


def answerable_squad(config: Mapping[str, Any]) -> dict[str, Any]:
    """lm-eval's prompts, asking only for the written answer to the answerable questions.

    Its other request, the chance of "unanswerable", never reaches the metric's threshold of 1.
    """
    stock = config["class"]

    def construct_requests(task: Any, doc: Mapping[str, Any], ctx: str, **options: Any) -> list[Any]:
        requests: list[Any] = stock.construct_requests(task, doc, ctx, **options)
        return requests[:1] if doc["answers"]["text"] else []

    methods = {
        # The stock methods lack the second argument that lm-eval passes for few-shot examples.
        "doc_to_text": lambda task, doc, _=None: stock.doc_to_text(task, doc),
        "doc_to_target": lambda task, doc, _=None: stock.doc_to_target(task, doc).removeprefix(" "),
        "construct_requests": construct_requests,
        "process_results": lambda _, doc, results: squad_scores(results[0], doc["answers"]["text"]),
    }
    splits = {"training_split": "train", "validation_split": "validation"}
    return {**config, **splits, "class": type(stock.__name__, (stock,), methods)}


def squad_scores(reply: str, answers: Sequence[str]) -> dict[str, float]:
    said = _words(reply)
    accepted = [words for words in map(_words, answers) if words] or [[]]
    return {
        "HasAns_exact": float(said in accepted),
        "HasAns_f1": max(_f1(said, words) for words in accepted),
    }


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(said: Sequence[str], wanted: Sequence[str]) -> float:
    if not said or not wanted:
        return float(said == wanted)
    return 2 * (Counter(said) & Counter(wanted)).total() / (len(said) + len(wanted))


def sandboxed(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` has its `!function` entries unresolved, as paths."""
    changed = {
        **config,
        "filter_list": None,
        "metric_list": [{"metric": METRIC, "aggregation": "mean", "higher_is_better": True}],
        "process_results": _judge_humaneval if config["task"] == "humaneval" else _judge_mbpp,
    }
    if examples := config.get("fewshot_config"):
        changed["fewshot_config"] = {**examples, "samples": _returned_literal(examples["samples"])}
    return changed


def _judge_humaneval(doc: Mapping[str, Any], replies: Sequence[str]) -> dict[str, float]:
    program = f"{doc['prompt']}{replies[0]}\n{doc['test']}\ncheck({doc['entry_point']})"
    return {METRIC: float(runs_to_end(program))}


def _judge_mbpp(doc: Mapping[str, Any], replies: Sequence[str]) -> dict[str, float]:
    return {METRIC: float(runs_to_end("\n".join([replies[0], *doc["test_list"][:3]])))}


def _returned_literal(reference: str) -> Any:
    """What the function at `folder/module.function` returns, read from its source."""
    module, _, name = reference.rpartition(".")
    tree = ast.parse(Path(f"{module}.py").read_text(encoding="utf-8"))
    function = next(node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name)
    return ast.literal_eval(
        next(node.value for node in function.body if isinstance(node, ast.Return) and node.value)
    )
