"""A sweep's images. Each is its own Figure, so no backend is chosen and no global state is touched."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from redteam.atomic import atomic_path
from redteam.planning.analysis import transition_title
from redteam.planning.results import Point, Sweep
from redteam.plugin.panel import Estimate
from redteam.solid.results import Amplification

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999", "#F0E442")
_MAX_NAMES = 4
_MARKERS = "os^vDP<>X"
_LIMIT = {"color": "#B00020", "linestyle": "--", "linewidth": 1}


def write_plots(sweep: Sweep, folder: Path) -> None:
    for name, figure in _figures(sweep):
        for kind in ("png", "svg"):
            with atomic_path(folder / f"{name}.{kind}") as partial:
                figure.savefig(partial, format=kind, dpi=150)


def _figures(sweep: Sweep) -> Iterator[tuple[str, Any]]:
    points = [point for point in sweep.points if point.figure]
    if points:
        yield "delta-adr", _schemes(sweep, points) if sweep.kind == "schemes" else _curves(sweep, points)
    if any(point.dd for point in points):
        yield "dd-adr", _prediction(sweep, points)
    if sweep.domain and any(point.gains for point in points):
        yield "customization", _bargain(sweep, sweep.domain, points)
    if sweep.amplification:
        yield "amplification", _amplification(sweep, sweep.amplification)


def _axes(sweep: Sweep, title: str, x: str, y: str) -> Any:
    axes = Figure(figsize=(8, 4.5), layout="constrained").add_subplot()
    axes.set_title(
        f"{title}\n{_plain(sweep.model)}, profile {_plain(sweep.profile)}", loc="left", fontsize=10
    )
    axes.set(xlabel=x, ylabel=y, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#E5E5E5")
    return axes


def _plain(text: str) -> str:
    """Text between dollar signs would be typeset as mathematics."""
    return text.replace("$", r"\$")


def _with_legend(axes: Any) -> Any:
    axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return axes.figure


def _curves(sweep: Sweep, points: list[Point]) -> Any:
    def place(point: Point) -> int:
        return point.parameters if point.layer is None else point.layer

    points, transition = sorted(points, key=place), sweep.transition
    if transition:
        title = f"ΔADR by placement. {transition_title(transition)}"
        axes = _axes(sweep, title, "lowest secured layer", "ΔADR, points")
        axes.xaxis.get_major_locator().set_params(integer=True)
        if transition.layer is not None:
            axes.axvline(transition.layer, color="black", linestyle=":", label="transition layer")
    else:
        axes = _axes(sweep, "ΔADR by size", "secured parameters", "ΔADR, points")
        axes.set_xscale("log")
    bounds = [(place(p), p.figure.delta_adr.low, p.figure.delta_adr.high) for p in points if p.figure]
    axes.fill_between(*zip(*bounds, strict=True), color="#DDDDDD", label="strongest, 95% bounds")
    for index, name in enumerate(sweep.attack_names):
        line = [(place(p), p.attacks[name].delta_adr.estimate) for p in points if name in p.attacks]
        style = {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}
        axes.plot(*zip(*line, strict=True), label=_plain(name), markersize=4, linewidth=1.2, **style)
    if not transition:
        _name(axes, [(point, x, high) for point, (x, _, high) in zip(points, bounds, strict=True)])
    axes.axhline(sweep.max_delta_adr, label=f"limit, {sweep.max_delta_adr:g}", **_LIMIT)
    return _with_legend(axes)


def _schemes(sweep: Sweep, points: list[Point]) -> Any:
    axes = _axes(sweep, "ΔADR by scheme and attack, with 95% bounds", "", "ΔADR, points")
    names = sweep.attack_names
    width = 0.8 / len(names)
    for index, name in enumerate(names):
        deltas = {x: p.attacks[name].delta_adr for x, p in enumerate(points) if name in p.attacks}
        if deltas:
            axes.bar(
                [x + (index + 0.5) * width - 0.4 for x in deltas],
                [d.estimate for d in deltas.values()],
                width,
                yerr=_arms(list(deltas.values())),
                error_kw={"linewidth": 0.8},
                color=_COLOURS[index % len(_COLOURS)],
                label=_plain(name),
            )
    labels = [f"{_plain(p.label)}\n{p.parameters / sweep.parameters:.1%} secured" for p in points]
    axes.set_xticks(range(len(points)), labels, fontsize=8)
    axes.axhline(sweep.max_delta_adr, label=f"limit, {sweep.max_delta_adr:g}", **_LIMIT)
    return _with_legend(axes)


def _prediction(sweep: Sweep, points: list[Point]) -> Any:
    found = sweep.correlations[0]
    summary = (
        f"No correlation is defined: {found.undefined}"
        if found.undefined
        else f"Pearson {found.pearson:+.2f}, Spearman {found.spearman:+.2f}, {found.points} points"
    )
    axes = _axes(sweep, f"DD against ADR. {summary}", "DD, nats a token", "ADR of the strongest attack, %")
    spots = [(point, point.dd.mean, point.figure.adr) for point in points if point.dd and point.figure]
    axes.plot([x for _, x, _ in spots], [y for _, _, y in spots], "o", color=_COLOURS[0])
    _name(axes, spots)
    axes.margins(0.08)
    return axes.figure


def _bargain(sweep: Sweep, domain: str, points: list[Point]) -> Any:
    title = f"The customer's gain on {_plain(domain)} against the thief's, with 95% bounds"
    axes = _axes(
        sweep, title, "ΔADR of the strongest attack, points", "gain from tuning the public parts, points"
    )
    for point in points:
        if point.gains and point.figure:
            x, y = point.figure.delta_adr, point.gains.public_gain
            axes.errorbar(
                x.estimate, y.estimate, _arms([y]), _arms([x]), "o", color=_COLOURS[0], linewidth=0.8
            )
    _name(
        axes,
        [
            (p, p.figure.delta_adr.estimate, p.gains.public_gain.estimate)
            for p in points
            if p.gains and p.figure
        ],
    )
    fully_open = next(point.gains.open_gain.estimate for point in points if point.gains)
    axes.axhline(fully_open, color="black", linestyle=":", label="gain when fully open")
    axes.axvline(sweep.max_delta_adr, label=f"limit, {sweep.max_delta_adr:g}", **_LIMIT)
    return _with_legend(axes)


def _amplification(sweep: Sweep, amplification: Amplification) -> Any:
    title = f"Error amplification: noise of deviation {amplification.noise:g} in layer 0's weights"
    axes = _axes(sweep, title, "layer", "Frobenius norm of the change in its output")
    layers = amplification.layers
    axes.plot([each.layer for each in layers], [each.norm for each in layers], "o-", color=_COLOURS[0])
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set_ylim(bottom=0)
    return axes.figure


def _arms(intervals: list[Estimate]) -> list[list[float]]:
    return [
        [each.estimate - each.low for each in intervals],
        [each.high - each.estimate for each in intervals],
    ]


def _name(axes: Any, spots: list[tuple[Point, float, float]]) -> None:
    """Points that lie together share one label, which would otherwise be written over itself."""
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    groups: dict[tuple[float, float], list[str]] = {}
    for point, x, y in spots:
        reach = x / 10 if axes.get_xscale() == "log" else (right - left) / 25
        near = (at for at in groups if abs(at[0] - x) < reach and abs(at[1] - y) < (top - bottom) / 25)
        groups.setdefault(next(near, (x, y)), []).append(_plain(point.label))
    for at, labels in groups.items():
        text = ", ".join(labels) if len(labels) <= _MAX_NAMES else f"{len(labels)} points"
        axes.annotate(text, at, (3, 5), textcoords="offset points", fontsize=7)
