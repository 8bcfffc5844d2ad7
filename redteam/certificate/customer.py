"""The short statement for customers. It says nothing of the partition or of the single attacks."""

from datetime import datetime
from typing import Literal

from pydantic import PositiveInt

from redteam.certificate.assurance import Assurance
from redteam.certificate.policy import Policy
from redteam.certificate.profile_digest import shortcomings
from redteam.certificate.record import Certificate
from redteam.certificate.verdict import Verdict
from redteam.records import Record


class CustomerStatement(Record):
    format_version: Literal[1]
    verdict: Verdict
    waivers: tuple[str, ...] = ()
    highest_adr: float | None = None
    assurance: Assurance
    edition: PositiveInt = 1
    profile_digest: str | None = None
    """Left out where no pin may accept the run."""
    policy: Policy
    """A PASS means nothing without the limits that it was within."""
    created: datetime

    @classmethod
    def of(cls, certificate: Certificate) -> "CustomerStatement":
        return cls(
            format_version=1,
            verdict=certificate.verdict,
            waivers=certificate.policy.waivers,
            highest_adr=certificate.highest_adr,
            assurance=certificate.assurance,
            edition=certificate.edition,
            profile_digest=None
            if shortcomings(certificate, certificate.policy)
            else certificate.profile_digest,
            policy=certificate.policy,
            created=certificate.created,
        )
