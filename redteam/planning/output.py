"""The output folder of `plan --confirm` and `sweep`: a folder of results for each, and the run folder."""

import re
from itertools import count
from pathlib import Path

from redteam.atomic import write_text
from redteam.records import Record


def retire(results: Path) -> None:
    """Move the last run's results to `earlier/`: an old PASS must not stand beside this run's."""
    if results.exists():
        earlier = results.parent / "earlier"
        earlier.mkdir(exist_ok=True)
        places = (earlier / f"{results.name}-{number}" for number in count(1))
        results.rename(next(place for place in places if not place.exists()))


def keep(record: Record, results: Path, kind: str, label: str) -> str:
    """Write a point's record among the results, under a name of its own, and give its path there."""
    stem = re.sub(r"[^\w.-]+", "-", label, flags=re.ASCII).strip(".-")[:80] or "point"
    while (results / kind / f"{stem}.json").exists():
        stem += "_"
    write_text(results / kind / f"{stem}.json", record.model_dump_json(indent=2) + "\n")
    return f"{kind}/{stem}.json"
