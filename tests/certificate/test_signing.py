"""Keys, and what is signed with them."""

import base64
import json
import shutil
import stat
import subprocess

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from redteam import Certificate, RedteamError
from redteam.certificate.signing import PASSPHRASE, SIGNED_FILES, generate_keys, load_signer

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")


def openssl_key(folder, algorithm, option=None, *more):
    key, options = folder / "openssl.pem", ("-pkeyopt", option) if option else ()
    arguments = ["openssl", "genpkey", "-algorithm", algorithm, *options, *more, "-out", key]
    subprocess.run(arguments, check=True, capture_output=True)
    return key


def payload(path):
    return base64.b64decode(json.loads(path.read_text())["payload"])


def test_the_envelopes_follow_dsse_and_in_toto(release):
    """Checked from the specifications, without the library that signed."""
    assert {path.name for path in release.run.iterdir()} == {"certificate.json", *SIGNED_FILES}
    public = load_pem_public_key(release.public_key.read_bytes())
    shipped = {name[7:]: d for name, d in release.certificate.checkpoint.files.items() if "public/" in name}
    for path in (release.envelope, release.statement):
        body, (signature,) = payload(path), json.loads(path.read_text())["signatures"]
        signed = b"DSSEv1 28 application/vnd.in-toto+json %d %b" % (len(body), body)
        public.verify(base64.b64decode(signature["sig"]), signed)
        statement = json.loads(body)
        assert statement["_type"] == "https://in-toto.io/Statement/v1"
        assert {s["name"]: s["digest"]["sha256"] for s in statement["subject"]} == shipped


def test_the_customers_statement_gives_nothing_else_away(release):
    statement = json.loads(payload(release.statement))
    assert set(statement["predicate"]) == {
        *("format_version", "verdict", "assurance", "policy", "created"),
        *("waivers", "highest_adr", "edition", "profile_digest"),
    }
    with pytest.raises(RedteamError, match="holds no results"):
        Certificate.read(release.statement)


def test_a_certificate_is_read_from_its_envelope_or_folder(release):
    assert Certificate.read(release.envelope) == Certificate.read(release.run) == release.certificate


@needs_openssl
@pytest.mark.parametrize(
    "kind",
    [
        ("ed25519",),
        ("EC", "ec_paramgen_curve:P-256"),
        ("EC", "ec_paramgen_curve:P-384", "-aes256", "-pass", f"env:{PASSPHRASE}"),
        ("RSA", "rsa_keygen_bits:2048"),
    ],
)
def test_an_openssl_key_adds_its_signature(release, command, gate, tmp_path, monkeypatch, kind):
    monkeypatch.setenv(PASSPHRASE, "pass phrase")
    key, public = openssl_key(tmp_path, *kind), tmp_path / "openssl.pub"
    export = ["openssl", "pkey", "-in", key, "-passin", f"env:{PASSPHRASE}", "-pubout", "-out", public]
    subprocess.run(export, check=True)
    assert list(gate(key=public)[1]) == ["wrong-key"]
    assert command("sign", release.run, "--key", key)[0] == 0
    assert gate(key=public) == gate(key=public, certificate=release.statement) == gate() == (0, {})


@needs_openssl
@pytest.mark.parametrize(
    ("kind", "cause"), [(("RSA", "rsa_keygen_bits:1024"), "1024 bits"), (("x25519",), "kind of key")]
)
def test_an_unfit_key_is_refused(tmp_path, kind, cause):
    with pytest.raises(RedteamError, match=cause):
        load_signer(openssl_key(tmp_path, *kind))


def test_what_is_no_private_key_is_refused(release):
    for path, cause in [
        (release.public_key, "is a public key"),
        (release.checkpoint / "partition.json", "not a PEM private key"),
        (release.run / "absent", "can't be read"),
    ]:
        with pytest.raises(RedteamError, match=cause):
            load_signer(path)


def test_an_encrypted_key_needs_its_passphrase(tmp_path, monkeypatch):
    monkeypatch.setenv(PASSPHRASE, "right")
    generate_keys(tmp_path / "a.key")
    assert load_signer(tmp_path / "a.key").public_key.keytype == "ed25519"
    for passphrase, cause in (("wrong", "does not open"), ("", "is encrypted")):
        monkeypatch.setenv(PASSPHRASE, passphrase)
        with pytest.raises(RedteamError, match=cause):
            load_signer(tmp_path / "a.key")


def test_keygen_keeps_the_key_private_and_overwrites_nothing(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    private, public = tmp_path / "redteam.key", tmp_path / "redteam.pub"
    assert command("keygen")[0] == 0
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    before = private.read_bytes(), public.read_bytes()
    for name in ("redteam.key", "redteam.pem", "other.pub", "."):
        assert command("keygen", name)[0] == 2
    assert tuple(path.read_bytes() for path in sorted(tmp_path.iterdir())) == before


def test_sign_refuses_a_certificate_that_contradicts_itself(release, command, tmp_path):
    release.certificate.replace(assurance="thorough").write(tmp_path / "edited.json")
    code, printed = command("sign", tmp_path / "edited.json", "--key", release.private_key)
    assert (code, "recorded as thorough" in printed) == (2, True)
    assert not list(tmp_path.glob("*.dsse.json"))


def test_sign_keeps_the_envelope_of_another_certificate(release, command):
    before = release.envelope.read_bytes()
    release.certificate.replace(notes=["later"]).write(release.file)
    code, printed = command("sign", release.file, "--key", release.private_key)
    assert (code, "different certificate" in printed) == (2, True)
    assert release.envelope.read_bytes() == before
