"""The score of the best answer that ignores the question."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from redteam.scoring.lm_eval.requests import Subtask
from redteam.scoring.lm_eval.tasks import squad_scores

_SQUAD_CANDIDATES = 20


def true_classes(subtasks: Sequence[Subtask]) -> tuple[int, ...] | None:
    """Each item's true answer, where every item offers the same two choices."""
    if not _is_multiple_choice(subtasks):
        return None
    # From the task's rows, not just those scored, so that the limit doesn't change the kind of task.
    offered = {
        tuple(sub.task.doc_to_choice(doc)) for sub in subtasks for doc in islice(sub.task.task_docs, 100)
    }
    if len(offered) > 1 or len(offered.pop()) != 2:
        return None
    right = [_right_positions(sub.task, doc) for sub in subtasks for doc in sub.docs]
    return tuple(min(positions) for positions in right) if all(len(p) == 1 for p in right) else None


def best_constant(subtasks: Sequence[Subtask], metric: str, classes: Sequence[int] | None) -> float:
    if classes is not None:
        return 1 / len(set(classes))
    if metric == "pass@1":
        return 0.0
    if metric.startswith("HasAns"):
        return _best_squad_reply([doc["answers"]["text"] for doc in subtasks[0].docs], metric)
    judges_itself = any(callable(sub.task.config.process_results) for sub in subtasks)
    if _is_multiple_choice(subtasks):
        return max(_best_position(subtasks), _tried(subtasks, metric, "") if judges_itself else 0)
    if judges_itself and all(sub.task.OUTPUT_TYPE == "generate_until" for sub in subtasks):
        # Its target may be a placeholder, or earn partial credit: only its own judge can tell.
        common = Counter(
            answer for sub in subtasks for doc in sub.docs for answer in sorted(_accepted(sub.task, doc))
        )
        return max(_tried(subtasks, metric, reply) for reply in ["", *dict(common.most_common(3))])
    pooled = _top_share(_accepted(sub.task, doc) for sub in subtasks for doc in sub.docs)
    if len(subtasks) == 1:
        return pooled
    # A subtask's examples give away its kind of answer ("Yes", "(A)"), so each has a constant of its own.
    # It comes from all of its rows: of one or two items, any answer is the most common.
    shares = [_top_share(_accepted(sub.task, doc) for doc in sub.task.eval_docs) for sub in subtasks]
    return max(pooled, fmean(shares, weights=[len(sub.docs) for sub in subtasks]))


def _tried(subtasks: Sequence[Subtask], metric: str, reply: str) -> float:
    return fmean(score for sub in subtasks for score in sub.judge_constant(reply)[metric])


def _is_multiple_choice(subtasks: Sequence[Subtask]) -> bool:
    return all(sub.task.OUTPUT_TYPE == "multiple_choice" for sub in subtasks)


def _best_position(subtasks: Sequence[Subtask]) -> float:
    items = [(sub.task, doc) for sub in subtasks for doc in sub.docs]
    if all(
        isinstance(sub.task.config.doc_to_target, int) and not sub.task.multiple_input for sub in subtasks
    ):
        # SciQ and TruthfulQA always list the truth in one place, which the model never sees.
        return fmean(1 / len(task.doc_to_choice(doc)) for task, doc in items)
    return _top_share(_right_positions(task, doc) for task, doc in items)


def _right_positions(task: Any, doc: Mapping[str, Any]) -> set[int]:
    gold = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
    if isinstance(gold, str):
        return {index for index, choice in enumerate(task.doc_to_choice(doc)) if choice == gold}
    return set(gold) if isinstance(gold, list) else {gold}


def _accepted(task: Any, doc: Mapping[str, Any]) -> set[str]:
    target = task.doc_to_target(doc)
    # GSM8K's target is a worked solution, of which only what follows "####" is compared.
    answers = target if isinstance(target, list) else [target]
    return {str(answer).rpartition("#### ")[2].strip().lower() for answer in answers}


def _top_share(accepted: Iterable[set[Any]]) -> float:
    items = list(accepted)
    return max(Counter(answer for item in items for answer in item).values(), default=0) / len(items)


def _best_squad_reply(answers: Sequence[Sequence[str]], metric: str) -> float:
    common = Counter(answer for item in answers for answer in dict.fromkeys(item))
    return max(
        fmean(squad_scores(reply, item)[metric] for item in answers)
        for reply, _ in common.most_common(_SQUAD_CANDIDATES)
    )
