"""Any certificate or envelope gives a result or a clean error, and never a false PASS."""

import base64
import copy
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redteam import Certificate, RedteamError
from redteam.certificate.signing import load_public_key
from redteam.certificate.verification import verify
from redteam.safe_json import MAX_BYTES, MAX_VALUES
from tests import releases

VALUES = st.sampled_from(
    [None, True, False, 0, -1, 1e308, 5e-324, 10**400, "", "pass", "completed", "\ud800", "\n", [], {}, [[]]]
) | st.recursive(
    st.floats() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def screen(tmp_path_factory):
    return releases.write_release(tmp_path_factory.mktemp("fuzz"), releases.passing_evidence("quick"))


def mutated(document, data):
    """A copy with one value, at any depth, replaced, removed or repeated."""
    root = parent = copy.deepcopy(document)
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        child = parent[key]
        if not (child and isinstance(child, dict | list)) or not data.draw(st.integers(0, 4)):
            break
        parent = child
    action = data.draw(st.sampled_from(["replace", "replace", "remove", "repeat"]))
    if action == "remove":
        del parent[key]
    elif action == "repeat" and isinstance(parent, list):
        parent.append(child)
    else:
        parent[key] = data.draw(VALUES)
    return root


def passes(screen, content, key):
    path = screen.checkpoint.parent / "fuzzed.json"
    path.write_bytes(content)
    with suppress(RedteamError):
        Certificate.read(path).model_dump_json()
    with suppress(RedteamError):
        result = verify(path, key=key, checkpoint=screen.checkpoint, require="screening")
        return json.loads(result.model_dump_json())["verified"]
    return False


@settings(max_examples=60)
@given(st.data())
def test_a_mutated_certificate_passes_only_if_it_is_still_a_pass(screen, data):
    document = json.loads(screen.file.read_text())
    part = data.draw(st.sampled_from([None, "attacks", "baselines", "stages"]))
    document = document | {part: mutated(document[part], data)} if part else mutated(document, data)
    if passes(screen, json.dumps(document).encode(), None):
        assert (document["verdict"], document["assurance"]) == ("pass", "screening")
        assert Certificate.model_validate(document).shipped_files == screen.certificate.shipped_files


@settings(max_examples=80)
@given(
    st.data(), st.sampled_from(["envelope", "statement"]), st.sampled_from(["outside", "payload", "bytes"])
)
def test_a_mutated_envelope_passes_only_with_the_payload_that_was_signed(screen, data, kind, where):
    original = getattr(screen, kind).read_bytes()
    envelope = json.loads(original)
    signed = base64.b64decode(envelope["payload"])
    if where == "outside":
        content = json.dumps(mutated(envelope, data)).encode()
    elif where == "payload":
        payload = base64.b64encode(json.dumps(mutated(json.loads(signed), data)).encode()).decode()
        content = json.dumps(envelope | {"payload": payload}).encode()
    else:
        at = data.draw(st.integers(0, len(original)))
        content = original[:at] + data.draw(st.binary(max_size=3)) + original[at + 1 :]
    if passes(screen, content, load_public_key(screen.public_key)):
        assert base64.b64decode(json.loads(content)["payload"], altchars=b"-_") == signed


def test_another_signers_dialect_of_dsse_is_read(screen):
    envelope = json.loads(screen.envelope.read_text())
    payload = base64.urlsafe_b64encode(base64.b64decode(envelope["payload"])).decode()
    envelope |= {"payload": payload, "signatures": [{"sig": envelope["signatures"][0]["sig"]}]}
    assert passes(screen, json.dumps(envelope).encode(), load_public_key(screen.public_key))


BAD = {
    "appears twice": b'{"verdict": "fail", "verdict": "pass"}',
    "'high' is nan": b'{"high": NaN}',
    "'high' is inf": b'{"high": 1e999}',
    "levels deep": b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}",
    "nested more than": b"[" * 100_000,
    "larger than": b" " * (MAX_BYTES + 1),
    "values": b'{"a": [' + b"0," * MAX_VALUES + b"0]}",
    "more problems": b'{"schema_version": 1, "attacks": [' + b"{}," * 5000 + b"{}]}",
    "surrogates": b'{"\\ud800": 1}',
    "digits": b'{"a": ' + b"9" * 5000 + b"}",
    "not usable JSON": b"\x89PNG",
    "not valid base64": b'{"payloadType": "application/vnd.in-toto+json", "payload": "!", "signatures": []}',
    "unknown key 'verdict'": b'{"payload": "e30=", "verdict": "pass"}',
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_a_short_error_that_names_the_cause(command, tmp_path, cause):
    (tmp_path / "bad.json").write_bytes(BAD[cause])
    code, printed = command("verify", tmp_path / "bad.json", "--allow-unsigned")
    assert code == 2
    assert cause in printed
    assert "bad.json" in printed
    assert "unexpected" not in printed
    assert len(printed) < 500
