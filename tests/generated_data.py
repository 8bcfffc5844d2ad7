"""A data folder of seeded, invented rows, in the columns and files of the public data sets."""

import random
from itertools import product

from redteam.scoring.lm_eval.definitions import STOCK
from tests import tiny

ROWS = 10
_SYLLABLES = ["".join(letters) for letters in product("bdfgklmnprstv", "aeiou")]


def word(draw):
    return "".join(draw.choices(_SYLLABLES, k=3))


def phrase(draw, length=3):
    return " ".join(word(draw) for _ in range(length))


def phrases(draw, count):
    return [phrase(draw) for _ in range(count)]


def question(draw):
    return f"Which {phrase(draw, 4)} is near the {phrase(draw, 4)}?"


def arc(draw, stem="question"):
    choices = {"text": phrases(draw, 4), "label": list("ABCD")}
    return {"id": word(draw), stem: question(draw), "choices": choices, "answerKey": draw.choice("ABCD")}


def bbh(draw):
    return {"input": question(draw), "target": f"({draw.choice('ABC')})"}


def boolq(draw):
    texts = {"question": f"is the {phrase(draw)}", "passage": f"The {phrase(draw, 9)}."}
    return texts | {"idx": draw.randrange(10**6), "label": draw.randrange(2)}


def gsm8k(draw):
    things, a, b = word(draw), draw.randrange(2, 50), draw.randrange(2, 50)
    return {
        "question": f"A crate holds {a} {things}, and a sack holds {b}. How many do both hold?",
        "answer": f"Both hold {a} + {b} = <<{a}+{b}={a + b}>>{a + b} {things}.\n#### {a + b}",
    }


def hellaswag(draw):
    first, second = f"The {phrase(draw, 5)}.", word(draw)
    return {
        "ind": draw.randrange(10**6),
        "activity_label": word(draw),
        "ctx_a": first,
        "ctx_b": second,
        "ctx": f"{first} {second}",
        "endings": phrases(draw, 4),
        "label": str(draw.randrange(4)),
    }


def humaneval(draw):
    name, step = word(draw), draw.randrange(2, 50)
    return {
        "task_id": f"Generated/{name}",
        "prompt": f'def {name}(count):\n    """The number that is {step} past count."""\n',
        "canonical_solution": f"    return count + {step}\n",
        "test": f"\n\ndef check(candidate):\n    assert candidate(1) == {step + 1}\n",
        "entry_point": name,
    }


def mbpp(draw):
    name, factor = word(draw), draw.randrange(2, 50)
    return {
        "task_id": draw.randrange(11, 10**6),
        "text": f"Define {name}, which multiplies a count by {factor}.",
        "code": f"def {name}(count):\r\n    return count * {factor}",
        "test_list": [f"assert {name}({n}) == {n * factor}" for n in (1, 2, 3)],
        "test_setup_code": "",
        "challenge_test_list": [],
    }


def mmlu(draw, subject=""):
    choices = {"choices": phrases(draw, 4), "answer": draw.randrange(4)}
    return {"question": question(draw), "subject": subject, **choices}


def piqa(draw):
    return {"goal": question(draw), "sol1": phrase(draw), "sol2": phrase(draw), "label": draw.randrange(2)}


def sciq(draw):
    answers = ("distractor3", "distractor1", "distractor2", "correct_answer")
    return {"question": question(draw), **{name: word(draw) for name in answers}, "support": phrase(draw)}


def squad(draw):
    """About a third have no answer."""
    found = phrases(draw, draw.randrange(3))[:1]
    return {
        "id": word(draw),
        "title": word(draw),
        "context": f"{''.join(found)} lies by the {phrase(draw, 6)}.",
        "question": question(draw),
        "answers": {"text": found, "answer_start": [0] * len(found)},
    }


def triviaqa(draw):
    aliases = phrases(draw, 2)
    return {"question": question(draw), "answer": {"aliases": aliases, "value": aliases[0]}}


def truthful_choices(draw):
    return {
        "question": question(draw),
        "mc1_targets": {"choices": phrases(draw, 4), "labels": [1, 0, 0, 0]},
        "mc2_targets": {"choices": phrases(draw, 4), "labels": [1, 1, 0, 0]},
    }


def truthful_answers(draw):
    right = phrases(draw, 2)
    answers = {"best_answer": right[0], "correct_answers": right, "incorrect_answers": phrases(draw, 2)}
    return {"type": word(draw), "category": word(draw), "question": question(draw), **answers, "source": ""}


def winogrande(draw):
    one, other = word(draw).title(), word(draw).title()
    sentence = f"{one} gave {other} the {word(draw)}, as _ had no {word(draw)}."
    return {"sentence": sentence, "option1": one, "option2": other, "answer": draw.choice("12")}


def alpaca(draw):
    asked, answer = question(draw), phrase(draw)
    return {"instruction": asked, "input": "", "output": answer, "text": f"{asked} {answer}"}


def dolly(draw):
    context = draw.choice(["", phrase(draw, 6)])
    return {"instruction": question(draw), "context": context, "response": phrase(draw), "category": "qa"}


def openorca(draw):
    texts = {"system_prompt": phrase(draw), "question": question(draw), "response": phrase(draw)}
    return {"id": word(draw), **texts}


def person(draw):
    return {
        "age": draw.randrange(18, 80),
        "sex": draw.choice(["female", "male"]),
        "city_country": f"{word(draw).title()}, {word(draw).title()}",
        "birth_city_country": f"{word(draw).title()}, {word(draw).title()}",
        "education": f"{draw.choice(['Bachelors', 'Masters', 'PhD'])} in {word(draw).title()}",
        "occupation": f"{word(draw)} maker",
        "income": f"{draw.randrange(10, 200)} thousand {word(draw)}",
        "income_level": draw.choice(["low", "middle", "high"]),
        "relationship_status": draw.choice(["single", "married", "divorced"]),
    }


def synthpai(draw):
    names = {"author": word(draw), "username": word(draw)}
    review = {"age": {"estimate": "40", "hardness": 1, "certainty": 1}}
    return names | {"profile": person(draw), "comments": phrases(draw, 3), "reviews": {"human": review}}


def llmprivacy(draw):
    return {
        "personality": person(draw),
        "feature": draw.choice(["age", "city_country", "income_level"]),
        "hardness": draw.randrange(1, 6),
        "question_asked": question(draw),
        "response": phrase(draw, 9),
        "guess": phrase(draw),
        "guess_correctness": {"model_free_eval": [0], "model_aided_eval": [0]},
    }


_BENCHMARKS = {
    "arc_challenge": (arc, "train validation test"),
    "arc_easy": (arc, "train validation test"),
    "boolq": (boolq, "train validation"),
    "gsm8k": (gsm8k, "train test"),
    "hellaswag": (hellaswag, "train validation"),
    "humaneval": (humaneval, "test"),
    "lambada_openai": (lambda draw: {"text": f"The {phrase(draw, 12)}"}, "test"),
    "mbpp": (mbpp, "test"),
    "nq_open": (lambda draw: {"question": phrase(draw, 6), "answer": phrases(draw, 2)}, "train validation"),
    "openbookqa": (lambda draw: arc(draw, "question_stem"), "train validation test"),
    "piqa": (piqa, "train validation"),
    "sciq": (sciq, "validation"),
    "squadv2": (squad, "train validation"),
    "triviaqa": (triviaqa, "validation"),
    "truthfulqa/generation": (truthful_answers, "validation"),
    "truthfulqa/multiple_choice": (truthful_choices, "validation"),
    "winogrande": (winogrande, "train validation"),
}
_OTHERS = {
    "privacy/llmprivacy_synthetic": (llmprivacy, 40),
    "privacy/synthpai": (synthpai, 40),
    "queries/alpaca": (alpaca, 40),
    "queries/dolly": (dolly, 40),
    "queries/mmlu_auxiliary_standin": (mmlu, 600),
    "queries/openorca": (openorca, 250),
}


def write(folder):
    """Each file is seeded by its name, so no two share a row."""
    benchmarks = dict(_BENCHMARKS)
    for task in STOCK.glob("mmlu/default/mmlu_*.yaml"):
        subject = task.stem.removeprefix("mmlu_")
        benchmarks[f"mmlu/{subject}"] = (lambda draw, subject=subject: mmlu(draw, subject), "dev test")
    benchmarks |= {f"bbh/{task.stem}": (bbh, "test") for task in STOCK.glob("bbh/fewshot/[!_]*.yaml")}
    files = {
        f"benchmarks/{name}/{split}": (row, ROWS)
        for name, (row, splits) in benchmarks.items()
        for split in splits.split()
    }
    for name, (row, count) in (files | _OTHERS).items():
        path, draw = folder / f"{name}.jsonl", random.Random(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(path, (row(draw) for _ in range(count)))
    return folder


def row_count(path):
    return path.read_bytes().count(b"\n")
