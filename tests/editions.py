"""`python -m tests.editions` freezes the built-in profiles, as they are now, as the next edition."""

import yaml

from redteam.certificate import assurance
from redteam.certificate.policy import BLACK_BOX
from redteam.certificate.profile import load_profile
from redteam.scoring.catalogue import SUITES, suite_listings


def installed():
    profiles = {name: load_profile(name).stages for name in ("quick", "standard", "thorough")}
    return assurance.Edition(
        profiles={name: [stage.name for stage in stages] for name, stages in profiles.items()},
        stages=list(
            {stage.model_dump_json(): stage for stages in profiles.values() for stage in stages}.values()
        ),
        optional_attacks=(*BLACK_BOX, "taylor-inversion"),
        suites={
            suite: {n: _frozen(n, each) for n, each in suite_listings(suite).items()} for suite in SUITES
        },
    )


def _frozen(name, listing):
    scores = [f"{name}_{metric.lower()}" for metric in listing.metrics if listing.metrics[1:]]
    return assurance.Benchmark(items=listing.items, scores=scores, runs_code=listing.runs_code)


def freeze(number):
    """Defaults are written out, as they may change too."""
    fields = installed().model_dump(mode="json")
    text = yaml.safe_dump(fields, sort_keys=False, default_flow_style=None, width=110)
    with (assurance.FOLDER / f"{number}.yaml").open("x") as file:
        file.write(
            f"# Edition {number} of the built-in profiles. Certificates rest on it: never edit it.\n{text}"
        )


if __name__ == "__main__":
    freeze(assurance.latest_edition() + 1)
