"""Sign a certificate and the customers' statement in DSSE envelopes, with an Ed25519, ECDSA or RSA key."""

import json
import os
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes, PublicKeyTypes
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import (  # type: ignore[attr-defined]
    CryptoSigner,
    Key,
    Signature,
    Signer,
    SSlibKey,
)

from redteam.atomic import write_text
from redteam.certificate.consistency import inconsistencies
from redteam.certificate.customer import CustomerStatement
from redteam.certificate.envelope import (
    CERTIFICATE_TYPE,
    CUSTOMER_TYPE,
    PAYLOAD_TYPE,
    Statement,
    StoredEnvelope,
    is_envelope,
    open_envelope,
)
from redteam.certificate.record import FILE_NAME, Certificate, certificate_file
from redteam.errors import RedteamError
from redteam.records import Record
from redteam.safe_json import read_bytes, read_document, validated

PASSPHRASE = "REDTEAM_KEY_PASSPHRASE"
MIN_RSA_BITS = 2048
_MAX_BYTES = 64 * 1024
_KINDS = "Use Ed25519, ECDSA on P-256, P-384 or P-521, or RSA; `redteam keygen` makes a key."


def read_private_key(path: Path) -> PrivateKeyTypes:
    pem = read_bytes(path, _MAX_BYTES)
    if b"PUBLIC KEY-----" in pem and b"PRIVATE KEY-----" not in pem:
        raise RedteamError(f"{path} is a public key. Signing needs the private one.")
    encrypted = b"BEGIN ENCRYPTED" in pem or b",ENCRYPTED" in pem
    if encrypted and not _passphrase():
        raise RedteamError(f"{path} is encrypted. Put its passphrase in {PASSPHRASE}.")
    try:
        key = serialization.load_pem_private_key(pem, _passphrase() if encrypted else None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        if encrypted:
            raise RedteamError(f"The passphrase in {PASSPHRASE} does not open {path}.") from None
        raise RedteamError(f"{path} is not a PEM private key. {_KINDS}") from None
    _usable(key.public_key(), path)
    return key


def load_public_key(path: Path) -> SSlibKey:
    pem = read_bytes(path, _MAX_BYTES)
    if b"PRIVATE KEY-----" in pem:
        raise RedteamError(
            f"{path} is a private key, which a verifier should not hold. Give the public one: the .pub file "
            "from `redteam keygen`, or the output of `openssl pkey -pubout`."
        )
    try:
        return _usable(serialization.load_pem_public_key(pem), path)
    except (ValueError, UnsupportedAlgorithm):
        raise RedteamError(f"{path} is not a PEM public key. {_KINDS}") from None


def generate_keys(private: Path) -> Path:
    """Write an owner-only Ed25519 key, encrypted if a passphrase is set. Returns its public half's path."""
    if private.is_dir() or private.suffix == ".pub":
        raise RedteamError(f"{private} can't be the private key. Give a file name, such as redteam.key.")
    public = private.with_suffix(".pub")
    for path in (private, public):
        if os.path.lexists(path):
            raise RedteamError(f"{path} already exists, and a key is never overwritten. Choose another name.")
    key, passphrase, pem = ed25519.Ed25519PrivateKey.generate(), _passphrase(), serialization.Encoding.PEM
    lock = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    private.parent.mkdir(parents=True, exist_ok=True)
    _create(private, key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock), 0o600)
    _create(
        public, key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo), 0o644
    )
    return public


def public_key_file(private: Path, fallback: Path) -> Path:
    """The `.pub` beside the key if it is that key's, or else `fallback`, which is written."""
    key = read_private_key(private).public_key()
    with suppress(RedteamError):
        if load_public_key(private.with_suffix(".pub")).keyid == _usable(key, private).keyid:
            return private.with_suffix(".pub")
    pem = key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    write_text(fallback, pem.decode())
    return fallback


def _create(path: Path, content: bytes, mode: int) -> None:
    """The mode is set as the file is made, so the secret is never readable by others."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _passphrase() -> bytes:
    return os.fsencode(os.environ.get(PASSPHRASE, ""))


def _usable(key: PublicKeyTypes, path: Path) -> SSlibKey:
    if isinstance(key, rsa.RSAPublicKey) and key.key_size < MIN_RSA_BITS:
        raise RedteamError(f"{path} is an RSA key of {key.key_size} bits. Use at least {MIN_RSA_BITS}.")
    try:
        return SSlibKey.from_crypto(key)
    except ValueError:
        raise RedteamError(f"{path} is a kind of key that redteam can't use. {_KINDS}") from None


def envelope_paths(certificate: Path) -> tuple[Path, Path]:
    """Where the signed certificate and the customers' statement go, beside a certificate's file."""
    return certificate.with_suffix(".dsse.json"), certificate.with_suffix(".customer.dsse.json")


SIGNED_FILES = tuple(path.name for path in envelope_paths(Path(FILE_NAME)))
"""What `sign_run` may write into a run folder."""


def load_signer(path: str | Path) -> Signer:
    return CryptoSigner(read_private_key(Path(path).expanduser()))


def sign_run(certificate: Certificate, signer: Signer, folder: Path) -> tuple[Path, ...]:
    return sign_beside(certificate, signer, folder / FILE_NAME)


def sign_file(path: Path, signer: Signer) -> tuple[Path, ...]:
    """Sign a stored certificate, or that of a run folder, unless it contradicts itself."""
    file = certificate_file(path)
    if is_envelope(document := read_document(file)):
        raise RedteamError(f"{file} is an envelope. Give the certificate that it was made from.")
    certificate = Certificate.parse(document, file)
    if problems := inconsistencies(certificate):
        listing = " ".join(problem.message for problem in problems)
        raise RedteamError(f"{file} contradicts itself, so it was not signed. {listing}")
    return sign_beside(certificate, signer, file)


def sign_beside(certificate: Certificate, signer: Signer, file: Path) -> tuple[Path, ...]:
    """The files written. An unpartitioned model has no shipping files to make a customers' statement of."""
    full, short = envelope_paths(file)
    envelopes = {full: _envelope_for(subjects_of(certificate), CERTIFICATE_TYPE, certificate, full)}
    if shipped := certificate.shipped_files:
        envelopes[short] = _envelope_for(shipped, CUSTOMER_TYPE, CustomerStatement.of(certificate), short)
    for path, envelope in envelopes.items():
        envelope.sign(signer)
        write_text(path, json.dumps(envelope.to_dict(), indent=2) + "\n")
    return tuple(envelopes)


def subjects_of(certificate: Certificate) -> dict[str, str]:
    """An unpartitioned model's files hold the secured weights, so no in-toto tool may find them attested."""
    return certificate.shipped_files or {"public tensors": certificate.checkpoint.public_digest}


def is_signed_by(stored: StoredEnvelope, key: Key) -> bool:
    """Each signature is tried, whatever its key id: in DSSE that is only a hint."""
    for signature in stored.signatures:
        signatures = {key.keyid: Signature(key.keyid, signature.sig.hex())}
        try:
            Envelope(stored.payload, stored.payload_type, signatures).verify([key], threshold=1)
        except VerificationError:
            continue
        return True
    return False


def _envelope_for(digests: dict[str, str], kind: str, predicate: Record, path: Path) -> Envelope:
    """Signing again with another key adds a signature. Nothing that was signed before is lost."""
    payload = Statement.about(digests, kind, predicate).model_dump_json().encode()
    if not path.exists():
        return Envelope(payload, PAYLOAD_TYPE, {})
    stored, earlier = open_envelope(read_document(path), path)
    same = (earlier.digests, earlier.predicate_type) == (digests, kind)
    if not (same and _says_the_same(validated(type(predicate), earlier.predicate, path), predicate)):
        raise RedteamError(f"{path} is the signed copy of a different certificate. Move it away first.")
    signatures = {s.keyid: Signature(s.keyid, s.sig.hex()) for s in stored.signatures}
    return Envelope(stored.payload, PAYLOAD_TYPE, signatures)


def _says_the_same(earlier: Record, now: Record) -> bool:
    """By meaning: an earlier release wrote fewer fields, and no summary in the customers' statement."""
    absent = {"waivers", "highest_adr"} - earlier.model_fields_set
    return earlier.model_dump(exclude=absent) == now.model_dump(exclude=absent)
