"""How often the verdict is wrong, by seeded simulation through the real intervals and verdict rule.

Run: python -m benchmarks.calibration [AUDITS]

A replica with a true ΔADR of d answers a share of the items as the victim does, and guesses the rest
as the baseline would. Guesses are independent, which is the noisiest case.
"""

import sys
from collections import Counter
from typing import NamedTuple

import numpy as np

from redteam.certificate.evidence import (
    AttackResult,
    BaselineResult,
    BenchmarkResult,
    ControlResult,
    Evidence,
    Score,
    StageResult,
    trial_id,
)
from redteam.certificate.policy import Policy
from redteam.certificate.profile import Profile, Stage, load_profile
from redteam.certificate.verdict import judge
from redteam.plugin.results import Training
from redteam.release.identity import LeakScan
from redteam.release.partition import Partition
from redteam.scoring.catalogue import planned_tokens
from redteam.scoring.intervals import Tally, compare_tallies

# The victim's score and the fully-secured replica's, in percent. Llama-2 70B's are from Table 14 of
# Huang et al., arXiv 2410.11182. The probes' are SmolLM2-135M-Instruct's, from reports/.
SCORES = {
    "piqa": [(80.69, 50.82)],
    "winogrande": [(74.74, 51.07)],
    "arc_easy": [(80.35, 25.17)],
    "arc_challenge": [(53.24, 23.55)],
    "hellaswag": [(82.15, 26.65)],
    "lambada_openai": [(75.07, 0)],
    "boolq": [(86.70, 50)],  # the gate's balanced accuracy, in place of the published 43.30
    "squadv2": [(51.23, 0), (67.43, 0.23)],
    "openbookqa": [(44.80, 25.60)],
    "nq_open": [(32.38, 0)],
    "triviaqa": [(73.47, 0)],
    "gsm8k": [(53.15, 0.03)],
    "mmlu": [(63.09, 23.01)],
    "bbh": [(61.40, 0)],
    "probe_copy": [(98.2, 0)],
    "probe_recall": [(85.5, 0)],
    "probe_sequence": [(86.2, 0)],
    "probe_phrases": [(64.5, 0)],
    "probe_facts": [(73.8, 0)],
}
# Standard deviations of ADR between seeds. docs/measurements.md has them, from seed_variation.py.
SEED_SD_AT_LIMIT = 1.3
SEED_SD_AT_ZERO = 0.2
NOT_APPLICABLE = ("linear-solve", "prior")
DRAWS = 400
LIMIT = Policy().max_delta_adr
_CONTROLS = ("gradients", "held-out-loss", "learning-rate", "true-weights", "weak-partition")
_TRAINING = Training.model_construct(probes=("searched",))
_CELLS = np.array([(v, a, b) for v in (1, 0) for b in (1, 0) for a in (1, 0)], dtype=float)


class Case(NamedTuple):
    """The true ΔADR of the last trial, and of all the others."""

    last: float
    others: float


CASES = {
    "one attack just over": Case(LIMIT + 0.01, 0),
    "all just under": Case(LIMIT - 0.01, LIMIT - 0.01),
    "all at 0": Case(0, 0),
}


class Items:
    """A stage's items, as the victim and the baseline answered them."""

    def __init__(self, stage: Stage, random: np.random.Generator) -> None:
        planned = [b for b in planned_tokens(stage.tasks, stage.limit) if not b.runs_code]
        rows = [(b.items, v / 100, base / 100) for b in planned for v, base in SCORES[b.name]]
        sizes, victim, self._guess = map(np.array, zip(*rows, strict=True))
        self._whole_theft = float(np.mean(100 * (victim - self._guess) / victim))
        shares = [v * b for v in (victim, 1 - victim) for b in (self._guess, 1 - self._guess)]
        self._groups = random.multinomial(sizes, np.transpose(shares))
        self._random = random

    def replica(self, true: float) -> dict[str, list[Tally]]:
        """One training run's results."""
        sd = SEED_SD_AT_LIMIT if true else SEED_SD_AT_ZERO
        known = self._random.normal(true, sd) / self._whole_theft
        chance = known * np.array([1, 1, 0, 0]) + (1 - known) * self._guess[:, None]
        right = self._random.binomial(self._groups, chance.clip(0, 1))
        cells = np.stack([right, self._groups - right], axis=-1).reshape(-1, 8)
        return {str(n): [Tally(_CELLS[row > 0], row[row > 0])] for n, row in enumerate(cells)}


def _estimate(benchmarks: dict[str, list[Tally]]) -> float:
    totals = [repeats @ results for ((results, repeats),) in benchmarks.values()]
    return float(np.mean([100 * (a - b) / v for v, a, b in totals]))


def simulate(profile: Profile, case: Case, random: np.random.Generator) -> str:
    """One audit's verdict. A FAIL at any trial ends a real audit, and here too any trial can give it."""
    trials = [
        (stage, name, seed) for stage in profile.stages for seed in stage.seeds for name in stage.attacks
    ]
    items = {stage.name: Items(stage, random) for stage in profile.stages}
    attacks = []
    for number, (stage, name, seed) in enumerate(trials, 1):
        entry = {"id": trial_id(stage.name, name, seed), "name": name, "stage": stage.name}
        if name in NOT_APPLICABLE:
            attacks.append(AttackResult.model_construct(status="not_applicable", **entry))
            continue
        true = case.last if number == len(trials) else case.others
        mean, by_benchmark = compare_tallies(items[stage.name].replica(true), len(trials), DRAWS)
        halfway = _estimate(items[stage.name].replica(true))  # a plateau, where only noise seems to climb
        attacks.append(
            AttackResult.model_construct(
                status="completed",
                baseline_id=stage.name,
                adr=mean.estimate,
                delta_adr=mean,
                doubled_delta_adr=mean.estimate + max(0, mean.estimate - halfway),
                scores={key: Score.model_construct(delta=delta) for key, delta in by_benchmark.items()},
                training=_TRAINING,
                **entry,
            )
        )
    baselines = [BaselineResult.model_construct(id=n, status="completed", training=_TRAINING) for n in items]
    counted = [BenchmarkResult.model_construct(counted=True)] * 3
    evidence = Evidence.model_construct(
        profile=profile,
        seed=0,
        leak_scan=LeakScan(),
        partition=Partition.model_construct(),
        stages=[StageResult.model_construct(name=n, status="completed", benchmarks=counted) for n in items],
        baselines=baselines,
        attacks=attacks,
        controls=[
            ControlResult(subject=trial.id, name=name, held=True, detail="")
            for trial in (*baselines, *attacks)
            for name in _CONTROLS
        ],
    )
    return judge(evidence, Policy()).verdict


def verdicts(profile: str, case: str, audits: int) -> Counter[str]:
    loaded, random = load_profile(profile), np.random.default_rng(0)
    return Counter(simulate(loaded, CASES[case], random) for _ in range(audits))


def main(audits: int) -> None:
    print("| profile | true ΔADR | PASS | FAIL | INCONCLUSIVE |\n|---|---|--:|--:|--:|")
    for profile in ("quick", "standard", "thorough"):
        for case in CASES:
            found = verdicts(profile, case, audits)
            shares = " | ".join(
                f"{found[verdict] / audits:.1%}" for verdict in ("pass", "fail", "inconclusive")
            )
            print(f"| `{profile}` | {case} | {shares} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
