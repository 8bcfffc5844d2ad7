import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from redteam.data.query import Query, Turn
from redteam.data.readers import read_queries, read_rows
from redteam.data.rows import MAX_ROW_CHARACTERS
from redteam.errors import RedteamError

ROWS = [
    {"prompt": "Order a café, politely", "completion": 'Say "please";\nthen wait'},
    {"prompt": "Add 2 and 3", "completion": "5"},
]
QUERIES = [Query((Turn("user", row["prompt"]), Turn("assistant", row["completion"]))) for row in ROWS]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def table(rows, delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *((row["prompt"], row["completion"]) for row in rows)]
    )
    return text.getvalue()


def save(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


SAVED = {
    "plain.jsonl": "\n".join(LINES),
    "gaps.jsonl": "\n" + "\n \n{}\n\ufeff".join(LINES) + "\n\n",
    "list.jsonl": json.dumps(ROWS),
    "lines.json": "\n".join(LINES),
    "lines.txt": "\n".join(LINES),
    "indented.JSON": json.dumps(ROWS, indent=2),
    "nan.json": json.dumps([row | {"score": float("nan"), "id": 2**70} for row in ROWS]),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "capitals.json": json.dumps([{key.upper(): value for key, value in row.items()} for row in ROWS]),
    "plain.csv": table(ROWS),
    "semicolons.csv": "sep=;\n" + table(ROWS, ";"),
    "title.csv": 'Our "best prompts,\nPrompt\n,\n' + table(ROWS, header=(" Prompt ", "COMPLETION")) + ",\n\n",
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "plain.tsv": table(ROWS, "\t"),
    "unicode-text.txt": table(ROWS, "\t"),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_way_of_saving_gives_the_same_queries(tmp_path, name, encoding, end):
    assert list(read_queries(save(tmp_path, name, SAVED[name].replace("\n", end), encoding))) == QUERIES


def test_parquet(tmp_path):
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*ROWS, {"completion": "orphan"}]), path)
    queries = read_queries(path)
    assert [next(queries), next(queries)] == QUERIES
    with pytest.raises(RedteamError, match=r"rows\.parquet, row 3: .*no prompt"):
        next(queries)


@pytest.mark.parametrize(
    ("name", "text", "texts"),
    [
        ("a.txt", "one, two\n\n three\u2028four \n", ["one, two", "three\u2028four"]),
        ("a.json", '["one", "two"]', ["one", "two"]),
        ("a.csv", 'Text\none, two\n"three; four"\n', ["one, two", "three; four"]),
        ("a.tsv", 'text\tid\n"Hi," she said\t1\n"Bye\t2\n', ['"Hi," she said', '"Bye']),
    ],
)
def test_plain_text(tmp_path, name, text, texts):
    assert list(read_queries(save(tmp_path, name, text))) == [Query(text=text) for text in texts]


def test_rows_know_the_line_they_start_on(tmp_path):
    lines = {name: [row.line for row in read_rows(save(tmp_path, name, SAVED[name]))] for name in SAVED}
    assert lines["gaps.jsonl"] == [2, 5]
    assert lines["indented.JSON"] == [2, 6]
    assert lines["title.csv"] == [5, 7]


def test_other_columns_can_mark_the_header(tmp_path):
    rows = read_rows(save(tmp_path, "a.csv", "Report\nAuthor Id;Age\nx;30\n"), columns={"author_id"})
    assert [row.fields for row in rows] == [{"author_id": "x", "age": "30"}]


def test_json_larger_than_its_buffer(tmp_path):
    rows = [{"text": "é\\" * (number % 97), "n": [number / 7, None, True]} for number in range(6000)]
    found = list(read_rows(save(tmp_path, "a.json", json.dumps(rows, indent=0))))
    assert [row.fields for row in found] == rows
    assert found[-1].line == 2 + 8 * 5999


HUGE = "x" * (MAX_ROW_CHARACTERS + 1)
BROKEN = {
    "cut.jsonl": (LINES[0] + '\n{"text": "cut sho', "line 2: .*not valid JSON"),
    "cut.json": (f"[{LINES[0]},\n", "line 2: the list never ends"),
    "twice.jsonl": ('{"text": "a", "Text": "b"}', "line 1: 'text' is given twice"),
    "number.jsonl": (LINES[0] + "\n7", "line 2: a row must be an object"),
    "deep.jsonl": ('{"a":' * 40 + "1" + "}" * 40, "line 1: nested more than 32"),
    "deeper.json": ("[" * 100_000, "line 1: nested more than 32"),
    "huge.jsonl": (f'{{"text": "{HUGE}"}}', "line 1: the row is longer"),
    "endless.jsonl": (f'{{"text": "{HUGE * 2}', "line 1: the row is longer"),
    "huge.txt": (f"a\n{HUGE}", "line 2: the row is longer"),
    "emoji.jsonl": ('{"text": "\\ud83d"}', "line 1: .*surrogate"),
    "extra.csv": ("prompt,completion\na,b\nc,d,e\n", "line 3: the row has 3 cell"),
    "footer.csv": ("prompt,completion\na,b\nTotal: 1 row\n", "line 3: the row has 1 cell"),
    "quote.csv": ('prompt,completion\na,"b\nc,d\n', "line 2: .*Close each quoted cell"),
    "twice.csv": ("text,Text\na,b\n", "line 1: the column 'text' is given twice"),
    "headless.csv": ("a,b\nc,d\n", "none of the first 30 lines is a header"),
    "header.csv": ("prompt,completion\n", "has no rows"),
    "empty.jsonl": ("", "has no rows"),
    "book.csv": ("PK\x03\x04", "workbook"),
    "fake.parquet": ("prompt", "can't be read as Parquet"),
    "notes.pdf": ("text", "can't be read. Save it as"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_names_file_line_and_cause(tmp_path, name):
    text, message = BROKEN[name]
    with pytest.raises(RedteamError, match=f"{name}.*{message}"):
        list(read_queries(save(tmp_path, name, text)))


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.csv"])
def test_a_code_page_is_not_guessed(tmp_path, name):
    with pytest.raises(RedteamError, match=r"line 3: the text is not UTF-8"):
        list(read_rows(save(tmp_path, name, '"text"\n"tea"\n"café"\n', "cp1252")))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
)
@pytest.mark.parametrize("text", ["a", "ab", "1. 请解释机器学习", "é" + "漢😀" * 3000], ids=len)
def test_short_and_wide_text_in_every_form(tmp_path, text, encoding):
    assert list(read_queries(save(tmp_path, "a.txt", text, encoding))) == [Query(text=text)]


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "utf-16-le", "utf-16-be"])
def test_text_that_could_be_taken_for_other_text_is_refused(tmp_path, encoding):
    with pytest.raises(RedteamError, match=r"line 1: .*the file as UTF-8"):
        list(read_rows(save(tmp_path, "a.txt", "一二 is twelve\n", encoding)))


CELLS = st.text("ab é漢,;|\t\n\"'\\{[", min_size=1).filter(str.strip)


@given(
    st.lists(st.fixed_dictionaries({"prompt": CELLS, "completion": CELLS}), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_cells_survive_any_delimiter(tmp_path_factory, rows, delimiter):
    path = save(tmp_path_factory.getbasetemp(), "cells.csv", table(rows, delimiter))
    assert [row.fields for row in read_rows(path)] == rows


PIECES = [
    b"text",
    b'"text"',
    b"messages",
    b"choices",
    b"\xff\xfe",
    *(bytes([b]) for b in b'{}[]":,\n\t\x001\xe9'),
]


@given(
    st.lists(st.sampled_from(PIECES), max_size=20).map(b"".join),
    st.sampled_from(["json", "csv", "tsv", "txt"]),
)
def test_any_bytes_are_read_or_refused_by_name(tmp_path_factory, content, suffix):
    path = tmp_path_factory.getbasetemp() / f"noise.{suffix}"
    path.write_bytes(content)
    try:
        outcome = all(query.as_text() for query in read_queries(path))
    except RedteamError as error:
        outcome = str(path) in str(error)
    assert outcome
