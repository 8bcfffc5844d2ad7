"""Which file of a run folder holds each replica that its certificate reports."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from redteam.atomic import write_text
from redteam.certificate.record import FILE_NAME, Certificate
from redteam.plugin.results import Blueprint, Replica
from redteam.records import Record, file_digest
from redteam.store import Store, checksum

INDEX = Path("private", "replicas.json")


class IndexedReplica(Record):
    file: Path
    """Within the run folder."""
    checksum: str
    blueprint: Blueprint


class ReplicaIndex(Record):
    format_version: Literal[1]
    certificate: str
    """The SHA-256 of the certificate's file, since audits of other partitions may share the folder."""
    checkpoint: str
    """Its folder, as a file URI, which can hold any name."""
    replicas: dict[str, IndexedReplica]

    @property
    def folder(self) -> Path:
        return Path(unquote(self.checkpoint.removeprefix("file://"), errors="surrogateescape"))


def write_index(
    store: Store, checkpoint: Path, certificate: Certificate, replicas: Mapping[str, Replica]
) -> None:
    """`replicas` are by the ids of their trials."""
    completed = {attack.id for attack in certificate.attacks if attack.status == "completed"}
    index = ReplicaIndex(
        format_version=1,
        certificate=file_digest(store.root / FILE_NAME),
        checkpoint=checkpoint.absolute().as_uri(),
        replicas={
            trial: IndexedReplica(
                file=replica.weights.relative_to(store.root),
                checksum=checksum(replica.weights),
                blueprint=replica.blueprint,
            )
            for trial, replica in replicas.items()
            if trial in completed
        },
    )
    write_text(store.root / INDEX, index.model_dump_json(indent=2) + "\n")
