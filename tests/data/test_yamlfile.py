import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import JsonValue, field_validator

from redteam.data.yamlfile import builtin_or_file, read_yaml
from redteam.errors import RedteamError
from redteam.records import Record


class Settings(Record):
    name: str = ""
    limit: float | None = None
    extra: dict[str, JsonValue] = {}
    attacks: dict[str, dict[str, int]] = {}

    @field_validator("attacks", mode="before")
    @classmethod
    def _settings_are_optional(cls, value):
        return {name: settings or {} for name, settings in value.items()}


def read(folder, text, encoding="utf-8"):
    path = folder / "settings.yaml"
    path.write_bytes(text.encode(encoding))
    return read_yaml(path, Settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, end):
    assert read(tmp_path, f"name: café{end}limit: 5{end}", encoding) == Settings(name="café", limit=5)


def test_scalars_mean_what_they_look_like(tmp_path):
    extra = read(
        tmp_path, "extra: {lr: 1e-3, seed: 010, time: 1:30, country: no, rows: 1_000, a: null}"
    ).extra
    assert extra == {"lr": 0.001, "seed": 10, "time": "1:30", "country": "no", "rows": 1000, "a": None}


def test_a_date_stays_text_whatever_the_yaml_version(tmp_path):
    settings = read(tmp_path, "%YAML 1.1\n---\nname: 2024-06-01\nlimit: 010")
    assert settings == Settings(name="2024-06-01", limit=10)


def test_anchors_and_merges(tmp_path):
    extra = read(tmp_path, "extra:\n  a: &a {x: 1, y: 2}\n  b: {<<: *a, y: 3}").extra
    assert extra["b"] == {"x": 1, "y": 3}


def test_a_model_may_give_a_bare_key_a_meaning(tmp_path):
    assert read(tmp_path, "attacks:\n  sem:\n").attacks == {"sem": {}}


BOMB = "extra:\n  a0: &a0 [x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))
CHAIN = "extra:\n  a0: &a0 [x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(50))
MISTAKES = {
    "line 3: duplicate key 'limit', first on line 1": "limit: 1\nname: a\nlimit: 99",
    "line 1: duplicate key 'b'": "extra: {<<: {a: 1}, b: 1, b: 99}",
    "line 2: unknown key 'limt'": "name: a\nlimt: 1",
    "line 2: 'limit' has no value": "name: a\nlimit:\n",
    "line 1: 'limit' takes a number": "limit: true",
    "line 1: limit: .*finite": "limit: nan",
    "line 1: limit: .*valid number": "limit: 5,0",
    "line 2: .*tab": "extra:\n\ta: 1",
    "Line 1 has a no-break space": "name:\xa0a\nlimit: 1",
    "line 2: .*single document": "name: a\n---\nlimit: 1",
    "line 1: tags": "name: !!python/name:os.getcwd",
    "line 1: .*no finished anchor": "extra: &a {b: *a}",
    "line 1: .*control character": "name: \x07",
    "line 1: nested more than 32": "extra: " + "[" * 5000,
    "line 32: nested more than 32": CHAIN,
    "more than 20,000 values": BOMB,
    "longer than": "#" * 300_000,
    "holds no settings": "# nothing yet\n",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_file_line_and_cause(tmp_path, message):
    with pytest.raises(RedteamError, match=f"settings.yaml.*{message}"):
        read(tmp_path, MISTAKES[message])


def test_a_code_page_is_not_guessed(tmp_path):
    with pytest.raises(RedteamError, match=r"line 2: .*not UTF-8"):
        read(tmp_path, "limit: 1\nname: café", "cp1252")


PIECES = [
    "name",
    "extra",
    ": ",
    "\n",
    "  ",
    "- ",
    "&a ",
    "*a",
    "<<",
    "[",
    "]",
    "{",
    "}",
    "? ",
    "1",
    "'",
    "\\U",
]


@given(st.lists(st.sampled_from(PIECES), max_size=16).map("".join))
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, text):
    try:
        outcome = read(tmp_path_factory.getbasetemp(), text)
    except RedteamError as error:
        outcome = str(error)
    assert isinstance(outcome, Settings) or "settings.yaml" in outcome


def test_builtin_or_file(tmp_path):
    (tmp_path / "quick.yaml").touch()
    (mine := tmp_path / "mine.yml").touch()
    assert builtin_or_file("profile", "quick", tmp_path) == tmp_path / "quick.yaml"
    assert builtin_or_file("profile", str(mine), tmp_path) == mine
    with pytest.raises(RedteamError, match=r"Unknown profile 'quik'\. Did you mean 'quick'"):
        builtin_or_file("profile", "quik", tmp_path)
