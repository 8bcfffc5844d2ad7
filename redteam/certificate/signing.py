"""Sign a certificate, and the customers' statement, as in-toto Statements in DSSE envelopes."""

import json
from pathlib import Path

from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import CryptoSigner, Key, Signature, Signer  # type: ignore[attr-defined]

from redteam.atomic import write_text
from redteam.certificate.customer import CustomerStatement
from redteam.certificate.documents import read_document, validated
from redteam.certificate.envelope import (
    CERTIFICATE_TYPE,
    CUSTOMER_TYPE,
    PAYLOAD_TYPE,
    Statement,
    StoredEnvelope,
    open_envelope,
)
from redteam.certificate.keys import read_private_key
from redteam.certificate.record import FILE_NAME, Certificate
from redteam.errors import RedteamError
from redteam.records import Record


def envelope_paths(certificate: Path) -> tuple[Path, Path]:
    """Where the signed certificate and the customers' statement go, beside a certificate's file."""
    return certificate.with_suffix(".dsse.json"), certificate.with_suffix(".customer.dsse.json")


SIGNED_FILES = tuple(path.name for path in envelope_paths(Path(FILE_NAME)))
"""What `sign_run` may write into a run folder."""


def load_signer(path: str | Path) -> Signer:
    return CryptoSigner(read_private_key(Path(path).expanduser()))


def sign_run(certificate: Certificate, signer: Signer, folder: Path) -> tuple[Path, ...]:
    return sign_beside(certificate, signer, folder / FILE_NAME)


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
