import pytest

from redteam.data.contamination import BenchmarkItems
from redteam.data.query import to_query

ITEMS = BenchmarkItems(
    [
        "How many moons orbit the planet Mars?",
        "How many moons orbit the planet Saturn, by the latest count?",
        "Which of the following is true according to the passage?",
        "The sun",
        "What is rust?",
        "火星有几颗天然卫星",
        "?!",
    ]
)


@pytest.mark.parametrize(
    "fields",
    [
        {"text": "HOW  many moons orbit the\nplanet Mars"},
        {"text": "Quiz – “Ｈow many moons orbit the planet Mars?” Two."},  # noqa: RUF001
        {"prompt": "Write a quiz.", "completion": "1. How many moons orbit the planet Mars?"},
        {"instruction": "How many moons", "input": "orbit the planet Mars?"},
        {"prompt": "the sun.", "completion": "A star."},
        {"instruction": "Answer this.", "input": "What is rust?"},
        {"question": "The sun", "choices": ["shines", "rains"]},
        {"text": "请问火星有几颗天然卫星呢"},
    ],
)
def test_an_item_is_found(fields):
    assert ITEMS.found_in(to_query(fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"text": "How many moons orbit the planet Saturn?"},
        {"text": "How many moons orbit the planet Marsupia?"},
        {"prompt": "Why is the sun hot?"},
        {"prompt": "Name a star.", "completion": "The sun"},
        {"prompt": "Tom has a dog. Which of the following is true according to the passage?"},
        {"instruction": "Describe this.", "input": "The sun"},
        {"text": "..."},
    ],
)
def test_innocent_queries_stay(fields):
    assert not ITEMS.found_in(to_query(fields))
