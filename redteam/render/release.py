"""What was audited, in words: the partition, the leak scan and the record's particulars."""

from collections.abc import Iterator
from typing import Literal

from redteam.certificate.record import Certificate
from redteam.release.partition import Partition
from redteam.render.summary import amount

Protection = Literal["secured", "partly", "public"]


def places(partition: Partition) -> list[tuple[str, Protection]]:
    """The embeddings, each layer and the head, in the order in which they run."""
    secured = partition.secured
    partly = {layer for layer, _ in secured.parts}
    found: list[tuple[str, Protection]] = [("embeddings", "secured" if secured.embeddings else "public")]
    for layer in range(partition.layer_count):
        found.append(
            (str(layer), "secured" if layer in secured.layers else "partly" if layer in partly else "public")
        )
    return [
        *found,
        ("head", "partly" if secured.tied_head_ships else "secured" if secured.head else "public"),
    ]


def secured_share(partition: Partition) -> str:
    return f"{partition.secured_parameters / partition.total_parameters:.1%}"


def secured_size(partition: Partition) -> str:
    return f"{amount(partition.secured_parameters)} of {amount(partition.total_parameters)} parameters"


def partition_notes(partition: Partition) -> Iterator[str]:
    secured = partition.secured
    if taylor := partition.taylor:
        yield (
            f"TaylorMLP: {sum(taylor.columns):,} MLP columns, in {len(taylor.layers)} of the layers, ship as "
            f"Taylor coefficients of order {taylor.order}{', with clamped inputs' * taylor.clamped}."
        )
    elif secured.parts:
        yield f"Secured parts of layers: {', '.join(f'{layer}.{part}' for layer, part in secured.parts)}."
    if secured.tied_head_ships:
        yield "The head runs on the secured side, but its weights ship, as they are tied to the embeddings."
    if secured.logit_noise:
        yield f"The secured side adds Laplace noise of scale {secured.logit_noise:g} to every logit."


def leak_findings(certificate: Certificate) -> list[str]:
    return [leak.describe() for leak in certificate.leak_scan.leaks]


def leak_doubts(certificate: Certificate) -> list[str]:
    return [certificate.leak_scan.describe_unscanned(file) for file in certificate.leak_scan.unscanned]


def leak_summary(certificate: Certificate) -> str:
    scan, is_partitioned = certificate.leak_scan, bool(certificate.shipped_files)
    files = "the files that ship" if is_partitioned else "what would ship after partitioning"
    if scan.previous_release:
        files += f", or in the previous release, {scan.previous_release}"
    if scan.leaks:
        finding = f"Secured weights were found in {files}."
    elif scan.unscanned:
        finding = "No secured weight was found, but some files could not be cleared."
    elif scan.previous_release or certificate.scanned_contents:
        finding = f"No secured weight was found in {files}."
    else:
        finding = (
            f"No secured tensor's name was found in {files}. The certificate does not record a search of "
            "the tensors' values, which `redteam inspect` makes."
        )
    if is_partitioned:
        return finding
    return f"{finding} The audited folder is not partitioned: it holds the secured weights and must not ship."


def particulars(certificate: Certificate) -> list[tuple[str, str]]:
    checkpoint, machine = certificate.checkpoint, certificate.hardware
    limits = certificate.policy.model_dump(exclude={"format_version", "max_metrics"}, exclude_none=True)
    limits |= certificate.policy.max_metrics
    return [
        ("Model", f"{checkpoint.name} ({checkpoint.model_type}, {checkpoint.shipped_dtype})"),
        ("Issued", f"{certificate.created:%Y-%m-%d %H:%M %Z}".strip()),
        ("Profile", f"{certificate.profile.name}, seed {certificate.seed}, {certificate.precision} replicas"),
        ("Edition", f"{certificate.edition} of the built-in profiles"),
        ("Policy", ", ".join(f"{name} {str(v).lower().removesuffix('.0')}" for name, v in limits.items())),
        ("Hardware", f"{machine.name} ({machine.device}, {amount(machine.memory, 'B')})"),
        ("Versions", ", ".join(f"{name} {version}" for name, version in certificate.versions.items())),
    ]


def digests(certificate: Certificate) -> list[tuple[str, str]]:
    checkpoint = certificate.checkpoint
    return [
        ("Model digest", checkpoint.model_digest),
        ("Public digest", checkpoint.public_digest),
        ("Secured digest", checkpoint.secured_digest),
        *((f"Input {name}", digest) for name, digest in certificate.inputs.items()),
        *((f"Queries of {s.name}", s.queries.digest) for s in certificate.stages if s.queries),
    ]
