"""Adding to a built-in profile keeps its level, and nothing that is added can earn one."""

import pytest
import yaml

import redteam
from redteam import Certificate
from redteam.certificate import assurance as editions
from redteam.certificate.consistency import inconsistencies
from redteam.certificate.evidence import AttackResult
from redteam.certificate.policy import Policy
from redteam.certificate.profile import load_profile
from redteam.certificate.profile_digest import profile_digest
from redteam.data.stored_set import QuerySetManifest
from redteam.scoring import catalogue
from redteam.scoring.intervals import Interval
from tests import releases, tiny
from tests.render import readers


def with_last(evidence, stage=None, **result):
    *stages, last = evidence.profile.stages
    *results, scored = evidence.stages
    profile = evidence.profile.replace(stages=[*stages, last.replace(**stage or {})])
    return evidence.replace(profile=profile, stages=[*results, scored.replace(**result)])


def around(value):
    return Interval(low=value - 2.6, estimate=value, high=value + 2.6)


def with_tasks(evidence, gain=0, names=tuple(f"piqa_mine{n}" for n in range(160))):
    """Every attack gains `gain` points on the last stage's own benchmarks, and none on those added."""
    stage = evidence.stages[-1]
    own, first = [b.name for b in stage.benchmarks], stage.benchmarks[0]
    mean = gain * len(own) / (len(own) + len(names))

    def extended(trial, gain=None):
        if trial.stage != stage.name or not trial.scores:
            return trial
        level = trial.scores[first.name]
        scores = trial.scores | dict.fromkeys(names, level)
        if gain is None:
            return trial.replace(scores=scores)
        points = level.score + gain * first.victim / 100
        delta = Interval(low=gain - 9, estimate=gain, high=gain + 9)
        return trial.replace(
            scores=scores | dict.fromkeys(own, level.replace(score=points, delta=delta)),
            adr=trial.adr + mean,
            delta_adr=around(mean),
            doubled_delta_adr=mean if trial.training else None,
            own_delta_adr=Interval(low=gain - 4, estimate=gain, high=gain + 4),
            own_doubled_delta_adr=gain if trial.training else None,
        )

    return with_last(
        evidence,
        {"tasks": (*evidence.profile.stages[-1].tasks, "mine.yaml")},
        benchmarks=[*stage.benchmarks, *(first.replace(name=name, domain="other") for name in names)],
        own_benchmarks=own,
    ).replace(
        baselines=[extended(baseline) for baseline in evidence.baselines],
        attacks=[extended(attack, gain) for attack in evidence.attacks],
        controls=[control.replace(held_on_own=True) for control in evidence.controls],
    )


def outcome(evidence, **limits):
    certificate = Certificate.issue(evidence, Policy(**limits))
    return certificate.verdict, certificate.assurance


@pytest.fixture(scope="module")
def extended(standard_pass):
    return with_tasks(standard_pass)


@pytest.mark.parametrize(
    ("gain", "expected", "code"),
    [(0, ("pass", "standard"), 0), (6, ("pass", "screening"), 3), (15, ("fail", "standard"), 1)],
)
def test_added_benchmarks_dilute_nothing(release, gate, gain, expected, code):
    certificate = release.reissue(with_tasks(release.certificate.evidence(), gain)).certificate
    assert (certificate.verdict, certificate.assurance) == expected
    assert inconsistencies(certificate) == []
    assert gate()[0] == gate(certificate=release.statement)[0] == code
    words = readers.words(certificate, "terminal")
    assert ("built-in benchmarks alone" in words) == bool(gain)
    assert f"Highest ADR: {gain:.1f}%" in words


def test_the_required_policy_applies_to_the_levels_own_benchmarks(release, gate):
    lax = release.reissue(with_tasks(release.certificate.evidence(), 3), Policy(max_delta_adr=10))
    assert (lax.certificate.assurance, gate("--max-delta-adr", 10)) == ("standard", (0, {}))
    assert list(gate()[1]) == ["weak-assurance"]


def test_no_pin_accepts_a_diluted_pass(release, gate, tmp_path):
    evidence = with_last(with_tasks(release.certificate.evidence(), 6), {"tasks": ["standard", "sciq"]})
    (tmp_path / "p.yaml").write_text(yaml.safe_dump(evidence.profile.model_dump(mode="json")))
    release.reissue(evidence)
    assert "built-in benchmarks alone" in gate("--require", tmp_path / "p.yaml")[1]["wrong-profile"]


def test_an_absolute_adr_is_not_diluted(standard_pass):
    diluted = with_tasks(standard_pass, 15)
    assert outcome(diluted, max_delta_adr=20) == ("pass", "standard")
    assert outcome(diluted, max_delta_adr=20, max_adr=10)[0] == "fail"


def changed(entries, chosen, **changes):
    return [entry.replace(**changes) if chosen(entry) else entry for entry in entries]


def with_benchmarks(evidence, chosen, **changes):
    return with_last(evidence, benchmarks=changed(evidence.stages[-1].benchmarks, chosen, **changes))


def with_sem(evidence, **changes):
    return evidence.replace(attacks=changed(evidence.attacks, lambda a: a.id == "51k/sem/0", **changes))


def with_control(evidence, name, held):
    return evidence.replace(controls=changed(evidence.controls, lambda c: c.name == name, held_on_own=held))


def with_small_query_set(evidence):
    counts = {"train": 100, "validation": 2, "duplicates_dropped": 0, "benchmark_items_dropped": 0}
    manifest = QuerySetManifest(name="51k", digest="0" * 64, seed=0, sources=(), **counts)
    queries = evidence.stages[-1].queries.replace(manifest=manifest)
    return with_last(evidence, queries=queries).replace(profile_digest="0")


SABOTAGE = {
    "borrowed name": lambda e: with_benchmarks(e, lambda b: b.name == "humaneval", domain="other"),
    "few items": lambda e: with_benchmarks(e, lambda b: b.name == "piqa", items=100),
    "none of its own counts": lambda e: with_benchmarks(e, lambda b: b.domain != "other", counted=False),
    "an added one called own": lambda e: with_last(
        e, own_benchmarks=[*e.stages[-1].own_benchmarks, "piqa_mine0"]
    ),
    "no own figures": lambda e: with_last(e, own_benchmarks=None),
    "matching prior": lambda e: with_last(e, prior_adr=20, own_prior_adr=99),
    "no own interval": lambda e: with_sem(e, own_delta_adr=None),
    "still climbing": lambda e: with_sem(e, own_doubled_delta_adr=6),
    "not extrapolated": lambda e: with_sem(e, own_doubled_delta_adr=None),
    "true weights": lambda e: with_control(e, "true-weights", False),
    "weak partition": lambda e: with_control(e, "weak-partition", None),
    "same shape": lambda e: with_control(e, "same-shape", False),
    "lower limit": lambda e: with_last(e, {"limit": 1900}),
    "fewer tasks": lambda e: with_last(e, {"tasks": ["piqa", "mine.yaml"]}),
    "an attack's settings": lambda e: with_last(
        e, {"attacks": e.profile.stages[-1].attacks | {"sem": {"epochs": 1}}}
    ),
    "a small set named 51k": with_small_query_set,
}


@pytest.mark.parametrize("name", SABOTAGE)
def test_what_passes_only_on_the_whole_is_not_standard(extended, name):
    assert outcome(SABOTAGE[name](extended)) == ("pass", "screening")


def test_the_own_figures_are_recomputed(extended):
    for changes in ({"own_delta_adr": around(-3)}, {"own_delta_adr": None}, {"own_doubled_delta_adr": -1}):
        (problem,) = inconsistencies(Certificate.issue(with_sem(extended, **changes), Policy()))
        assert "own ΔADR of 51k/sem/0" in problem.message


def test_added_attacks_seeds_and_stages_keep_the_level(release, gate, tmp_path):
    stage = load_profile("standard").stages[-1].replace(name="mine", queries="100k", tasks=["probes"])
    written = {"name": "mine", "extends": "standard", "stages": [stage.model_dump(mode="json")]}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(written))
    evidence = releases.passing_evidence(str(tmp_path / "mine.yaml"))
    first, *rest = evidence.profile.stages
    first = first.replace(attacks=first.attacks | {"extra": {"steps": 3}}, seeds=[0, 1])
    absent = evidence.attacks[-1].replace(stage="quick")
    attacks = {
        f"quick/{name}/{seed}": absent.replace(id=f"quick/{name}/{seed}", name=name, seed=seed)
        for name in first.attacks
        for seed in first.seeds
    } | {attack.id: attack for attack in evidence.attacks}
    evidence = evidence.replace(
        checkpoint=release.certificate.checkpoint,
        profile=evidence.profile.replace(stages=[first, *rest]),
        attacks=list(attacks.values()),
    )
    certificate = release.reissue(evidence).certificate
    assert gate() == (0, {})
    release.envelope.unlink()
    certificate.replace(assurance="custom").write(release.file)  # as the first release issued it
    assert gate("--require", "custom", key=None) == (0, {})
    assert list(gate(key=None)[1]) == ["weak-assurance"]


def test_a_real_audit_measures_the_levels_own_benchmarks(passing, profile, audits, tmp_path, monkeypatch):
    """The tiny tasks are made built-in, and the tiny profile an edition's `quick`."""
    listings = {name: catalogue.Listing(domain="facts", definition=f"{name}.yaml") for name in tiny.TASKS}
    monkeypatch.setattr(catalogue, "listed", lambda: listings)
    monkeypatch.setattr("redteam.scoring.lm_eval.definitions.STOCK", profile.parent)
    monkeypatch.chdir(profile.parent)
    (stage,) = load_profile(str(profile)).stages
    budget = stage.budget.replace(queries=1100)
    stage = stage.replace(tasks=tiny.TASKS, queries="queries.jsonl", attacks=["skip", "sem"], budget=budget)
    edition = editions.Edition(
        profiles={"quick": ["tiny"], "standard": ["tiny", "more"], "thorough": ["tiny", "more"]},
        stages=[stage, stage.replace(name="more")],
        optional_attacks=[],
        suites={"facts": {name: {"items": tiny.TABLE} for name in tiny.TASKS}},
    )
    (audits / "editions" / "99.yaml").write_text(yaml.safe_dump(edition.model_dump(mode="json")))
    (audits / "quick.yaml").write_text(
        yaml.safe_dump({"name": "q", "stages": [stage.model_dump(mode="json")]})
    )
    rows = [{"question": f"{key} is", "answer": tiny.FACTS[key]} for key in tiny.KEYS[: tiny.TABLE]]
    tasks = [*tiny.TASKS, tiny.write_task(tmp_path, "mine", rows)]
    certificate = passing.again(
        tmp_path / "run", profile="quick", tasks=tasks, queries=profile.with_name("queries.jsonl")
    )
    assert (certificate.verdict, certificate.assurance, certificate.edition) == ("pass", "screening", 99)
    assert certificate.stages[0].own_benchmarks == tiny.TASKS
    assert inconsistencies(redteam.Certificate.read(tmp_path / "run")) == []
    plain = passing.again(tmp_path / "run", profile="quick")
    for ours, theirs in zip(certificate.attacks, plain.attacks, strict=True):
        assert ours.own_delta_adr.high == theirs.delta_adr.high
        assert ours.own_doubled_delta_adr == pytest.approx(theirs.doubled_delta_adr)


@pytest.mark.parametrize(
    ("stage", "settings", "level"),
    [("51k", {}, "standard"), ("51k", {"steps": 1}, "custom"), ("toy", {}, "custom")],
)
def test_an_attack_that_a_limit_rests_on_must_run_as_the_level_runs_it(
    release, gate, tmp_path, stage, settings, level
):
    evidence = release.certificate.evidence()
    *earlier, last = evidence.profile.stages
    own = {"own": settings}
    stages = (
        [last.replace(attacks=last.attacks | own)]
        if stage == "51k"
        else [last, last.replace(name="toy", attacks=own)]
    )
    entry = AttackResult(id=f"{stage}/own/0", name="own", stage=stage, suite=last.suite, seed=0)
    evidence = evidence.replace(
        profile=evidence.profile.replace(stages=[*earlier, *stages]),
        attacks=[*evidence.attacks, entry.replace(status="completed", metrics={"rate": 0})],
    )
    assert (outcome(evidence)[1], outcome(evidence, max_metrics={"own.rate": 0.5})[1]) == ("standard", level)
    if stage == "51k":
        release.reissue(evidence)
        (tmp_path / "policy.yaml").write_text("max_metrics: {own.rate: 0.5}")
        assert list(gate("--policy", tmp_path / "policy.yaml")[1]) == ["weak-assurance"] * bool(settings)


def test_no_pin_accepts_added_benchmarks_with_no_figures_for_the_built_in_ones(release, gate, tmp_path):
    evidence = with_last(
        with_tasks(release.certificate.evidence(), 6), {"tasks": ["standard", "sciq"]}, own_benchmarks=None
    )
    (tmp_path / "p.yaml").write_text(yaml.safe_dump(evidence.profile.model_dump(mode="json")))
    attacks = changed(evidence.attacks, bool, own_delta_adr=None, own_doubled_delta_adr=None)
    release.reissue(evidence.replace(attacks=attacks, profile_digest=profile_digest(evidence.profile)))
    assert "built-in benchmarks alone" in gate("--require", tmp_path / "p.yaml")[1]["wrong-profile"]
