"""A customisation in the terminal. It reads at 80 columns, and no text in it is taken for markup."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from redteam.customize.result import Customization, Gains, Training
from redteam.plugin.panel import Estimate
from redteam.render.terminal.checkpoint import partition_strip
from redteam.render.wording import amount

_METHODS = {"lora": "LoRA", "qlora": "QLoRA", "full": "Full tuning"}


def customization_report(result: Customization) -> RenderableType:
    parts: list[RenderableType] = [
        Text.assemble((result.checkpoint, "bold"), f"  domain: {result.domain}"),
        partition_strip(result.partition),
        "",
        Text(_headline(result), "bold"),
        "",
        _models(result),
        "",
        _tasks(result),
        "",
        *(Text(line) for line in _details(result)),
    ]
    return Group(*parts, *(Text(note, "yellow") for note in result.notes))


def _headline(result: Customization) -> str:
    cost = f"Securing costs {_points(result.cost, sign='')} points."
    if result.kept is None:
        return f"Tuning the fully open model shows no clear gain, so there is no share to keep.\n{cost}"
    kept = result.kept
    return (
        f"Tuning the public parts keeps {kept.estimate:.0f}% ({kept.low:.0f}% to {kept.high:.0f}%) "
        f"of the fully open gain.\n{cost}"
    )


def _points(value: Estimate, sign: str = "+") -> str:
    return f"{value.estimate:{sign}z.1f} ({value.low:z.1f} to {value.high:z.1f})"


def _table(first: str, *others: str) -> Table:
    numbers = (Column(title, justify="right", no_wrap=True) for title in others)
    return Table(Column(first, overflow="fold"), *numbers, box=None, pad_edge=False)


def _models(result: Customization) -> Table:
    def trained(training: Training | None) -> tuple[str, str]:
        if training is None:
            return "0", ""
        return amount(training.trained_parameters), f"{training.first_loss:.2f} to {training.last_loss:.2f}"

    table = _table("model", "score", "gain (95% interval)", "tuned", "training loss")
    table.add_row("untuned", f"{result.untuned:.1f}")
    for name, score, gain, training in (
        ("fully open", result.fully_open, result.open_gain, result.open_training),
        ("public only", result.public_only, result.public_gain, result.public_training),
    ):
        table.add_row(name, f"{score:.1f}", _points(gain), *trained(training))
    return table


def _tasks(result: Customization) -> Table:
    def scores(gains: Gains) -> Iterator[str]:
        return (f"{score:.1f}" for score in (gains.untuned, gains.fully_open, gains.public_only))

    table = _table("task", "items", "constant", "untuned", "fully open", "public only")
    for task in result.tasks:
        table.add_row(Text(task.name), f"{task.items:,}", f"{task.constant:.1f}", *scores(task))
    return table


def _details(result: Customization) -> Iterator[str]:
    recipe, data = result.recipe, result.data
    method = _METHODS[recipe.method] + (f" of rank {recipe.lora.rank}" if recipe.lora else "")
    unit = "pairs, with SimPO" if recipe.simpo else "rows"
    steps = result.open_training.steps
    yield f"{method} on {data.rows:,} {unit}: {steps:,} steps at a rate of {recipe.learning_rate:g}."
    dropped = {
        "holding a test item": data.test_items_dropped,
        "repeated": data.duplicates_dropped,
        "unusable": data.unusable_dropped,
        "too long": data.too_long_dropped,
    }
    if counts := ", ".join(f"{count:,} {why}" for why, count in dropped.items() if count):
        yield f"Rows dropped: {counts}."
    secured = result.secured
    yield f"Secured tensors: all {secured.tensors:,} bit-identical afterwards ({secured.after_tuning[:12]})."
