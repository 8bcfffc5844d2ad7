"""An in-toto Statement in a DSSE envelope, as it is stored. Opening one does not authenticate it."""

import base64
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, field_validator

from redteam.records import Record
from redteam.safe_json import Document, parse_document, validated

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
# URNs, since a URL would claim a domain.
CERTIFICATE_TYPE = "urn:redteam-audit:certificate:v1"
CUSTOMER_TYPE = "urn:redteam-audit:customer-statement:v1"
_MAX_SIGNATURES = 16


class _Digest(Record):
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _Subject(Record):
    name: str
    digest: _Digest


class Statement(Record):
    model_config = ConfigDict(serialize_by_alias=True)

    type: Literal["https://in-toto.io/Statement/v1"] = Field(alias="_type")
    subject: tuple[_Subject, ...] = Field(min_length=1)
    predicate_type: Literal["urn:redteam-audit:certificate:v1", "urn:redteam-audit:customer-statement:v1"] = (
        Field(alias="predicateType")
    )
    predicate: dict[str, JsonValue]

    @field_validator("subject")
    @classmethod
    def _named_once(cls, subjects: tuple[_Subject, ...]) -> tuple[_Subject, ...]:
        if len({subject.name for subject in subjects}) < len(subjects):
            raise ValueError("a file is listed twice")
        return subjects

    @classmethod
    def about(cls, digests: dict[str, str], predicate_type: str, predicate: Record) -> "Statement":
        fields = {
            "_type": STATEMENT_TYPE,
            "subject": [{"name": name, "digest": {"sha256": digests[name]}} for name in sorted(digests)],
            "predicateType": predicate_type,
            "predicate": predicate.model_dump(mode="json"),
        }
        return validated(cls, fields, "The statement to sign")

    @property
    def digests(self) -> dict[str, str]:
        return {subject.name: subject.digest.sha256 for subject in self.subject}


def _decoded(text: object) -> bytes:
    """DSSE allows both of base64's alphabets."""
    if not isinstance(text, str):
        raise ValueError("not base64 text")
    try:
        return base64.b64decode(text, altchars=b"-_" if "-" in text or "_" in text else None, validate=True)
    except ValueError:
        raise ValueError("not valid base64") from None


class _Signature(Record):
    keyid: str = ""
    sig: Annotated[bytes, BeforeValidator(_decoded)]


class StoredEnvelope(Record):
    """Unknown keys are refused: an unsigned `verdict` beside the payload would mislead another reader."""

    payload_type: Literal["application/vnd.in-toto+json"] = Field(alias="payloadType")
    payload: Annotated[bytes, BeforeValidator(_decoded)]
    signatures: tuple[_Signature, ...] = Field(max_length=_MAX_SIGNATURES)


def is_envelope(document: Document) -> bool:
    return "payload" in document or "payloadType" in document


def open_envelope(document: Document, source: Path) -> tuple[StoredEnvelope, Statement]:
    envelope, inside = validated(StoredEnvelope, document, source), f"The payload of {source}"
    return envelope, validated(Statement, parse_document(envelope.payload, inside), inside)
