"""`redteam plan`: SOLID's choice and, on request, the smallest bottom set that real audits pass.

The search assumes that securing one more layer never helps the thief. Only a PASS counts as one.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from redteam import progress
from redteam.atomic import write_text
from redteam.certificate.verdict import Verdict
from redteam.hardware import detect
from redteam.planning.results import AuditedSet, BottomSet, Confirmation, MeasuredSet, Outcome, Recommendation
from redteam.planning.settings import PlanSettings, plan_request
from redteam.planning.study import Study, keep, open_model, secured_set
from redteam.release.checkpoint import Checkpoint
from redteam.release.identity import Identity
from redteam.release.trust import command_scope
from redteam.solid.difficulty import measure_curve, thinned
from redteam.solid.layerwise import LayerwiseModel, Sample, draw_sample
from redteam.solid.results import DD_SEEDS, Curve

RESULTS = "plan"


def search(start: int, largest: int, verdict: Callable[[int], Verdict]) -> None:
    """Gallop from `start` until one size passes and a smaller one doesn't, then bisect between them."""
    below, above = 0, largest + 1  # the largest size that didn't pass, and the smallest that did
    layers, step = min(start, largest), 1
    while above - below > 1:
        if verdict(layers) == "pass":
            above = layers
        else:
            below = layers
        if above > largest:
            layers = min(below + step, largest)
        elif below == 0:
            layers = max(above - step, 1)
        else:
            layers = (below + above) // 2
        step *= 2


def conclude(verdicts: Mapping[int, Verdict], largest: int, out_of_time: bool) -> Outcome:
    """There is none only if the largest set allowed was proven to FAIL, or no set is allowed."""
    if out_of_time:
        return "inconclusive"
    if "pass" in verdicts.values():
        return "found"
    return "none" if largest == 0 or verdicts.get(largest) == "fail" else "inconclusive"


def plan(
    model: str | Path, *, observer: progress.Observer | None = None, **options: object
) -> Recommendation:
    """`options` are the flags of `redteam plan`, with underscores. Only `confirm=True` writes to `out`."""
    request = plan_request(options)
    settings, sampling, auditing = request.settings, request.sampling, request.auditing
    observer = observer or progress.Observer()
    scope = command_scope(auditing.allow_pickle, auditing.trust_remote_code)
    with scope, progress.observed(observer):
        if settings.confirm:
            return _confirmed(Study(model, request, observer), settings)
        hardware, checkpoint = detect(auditing.device, auditing.memory), open_model(model)
        sample = draw_sample(checkpoint, sampling, hardware)
        layerwise = LayerwiseModel(checkpoint, sample, hardware)
        curve = measure_curve(layerwise, sampling.epsilon, _shown(checkpoint, settings))
        return _predicted(checkpoint, checkpoint.identify(), sample, curve, settings)


def _shown(checkpoint: Checkpoint, settings: PlanSettings) -> set[int]:
    count = checkpoint.release.architecture.layer_count
    return set(range(1, count + 1)) if settings.full_curve else thinned(count)


def _bottom(checkpoint: Checkpoint, layers: int, also: str | None = None) -> BottomSet:
    spec = f"bottom:{layers}" + ("" if also is None else f",{also}")
    return BottomSet(layers=layers, **dict(secured_set(checkpoint.repartitioned(spec))))


def _predicted(
    checkpoint: Checkpoint, identity: Identity, sample: Sample, curve: Curve, settings: PlanSettings
) -> Recommendation:
    points = {n: MeasuredSet(dd=dd, **dict(_bottom(checkpoint, n))) for n, dd in curve.bottom.items()}
    return Recommendation(
        model=identity.name,
        model_digest=identity.model_digest,
        layer_count=checkpoint.release.partition.layer_count,
        parameters=checkpoint.release.partition.total_parameters,
        bytes=checkpoint.release.partition.total_parameters * checkpoint.dtype.itemsize,
        sample=sample.summary,
        seeds=DD_SEEDS,
        epsilon=curve.epsilon,
        victim_loss=curve.victim_loss,
        dd_all=curve.everything,
        threshold=curve.threshold,
        curve=tuple(points.values()),
        choice=points.get(curve.choice or 0),
        max_secured=settings.max_secured,
    )


def _confirmed(study: Study, settings: PlanSettings) -> Recommendation:
    checkpoint = study.checkpoint
    count = checkpoint.release.architecture.layer_count
    sets = [_bottom(checkpoint, layers, settings.also) for layers in range(1, count + 1)]
    allowed = [each for each in sets if each.bytes <= (settings.max_secured or each.bytes)]
    with study.opened(RESULTS) as results:
        curve = study.curve(_shown(checkpoint, settings))
        predicted = _predicted(checkpoint, study.identity, study.sample, curve, settings)
        confirmed = predicted.replace(confirmation=_search(study, allowed, curve.choice or count, results))
        write_text(results / "plan.json", confirmed.model_dump_json(indent=2) + "\n")
    return confirmed


def _search(study: Study, allowed: list[BottomSet], start: int, results: Path) -> Confirmation:
    audits: dict[int, AuditedSet] = {}

    def verdict(layers: int) -> Verdict:
        candidate = allowed[layers - 1]
        progress.note(f"\nAuditing {candidate.spec}")
        certificate = study.audits.certificate(study.whole_model, candidate.spec, study.identity)
        audits[layers] = AuditedSet(
            verdict=certificate.verdict,
            assurance=certificate.assurance,
            attack=next((a.name for a in certificate.attacks if a.id == certificate.deciding_trial), None),
            delta_adr=certificate.delta_adr,
            reason=certificate.reasons[0].message,
            certificate=keep(certificate, results, "certificates", candidate.spec),
            **dict(candidate),
        )
        progress.note(f"{candidate.spec}: {certificate.verdict.upper()}")
        if not study.audits.is_finished(certificate):
            study.audits.require_time()
        return certificate.verdict

    try:
        search(start, len(allowed), verdict)
        out_of_time = False
    except progress.TimeLimitReached:
        out_of_time = True
    verdicts = {layers: audited.verdict for layers, audited in audits.items()}
    fewest = min((layers for layers in verdicts if verdicts[layers] == "pass"), default=0)
    return Confirmation(
        outcome=conclude(verdicts, len(allowed), out_of_time),
        passing=audits.get(fewest),
        is_smallest=fewest == 1 or verdicts.get(fewest - 1) == "fail",
        out_of_time=out_of_time,
        largest=allowed[-1] if allowed else None,
        audits=tuple(audits.values()),
    )
