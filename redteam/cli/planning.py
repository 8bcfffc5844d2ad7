"""`redteam plan` and `redteam sweep`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text
from typer import Option

from redteam.cli import flags
from redteam.cli.checkpoints import JsonOption
from redteam.cli.output import show, show_json, show_result, working


def plan(
    model: flags.Model,
    confirm: Annotated[
        bool, Option("--confirm", help="Search with real audits for the smallest set that passes.")
    ] = False,
    max_secured: Annotated[
        str | None, Option(metavar="SIZE", help="A limit on secured memory, such as 500MB.")
    ] = None,
    also: Annotated[
        str | None, Option(metavar="SPEC", help="With --confirm: secure this beside the bottom layers.")
    ] = None,
    full_curve: Annotated[bool, Option("--full-curve", help="Measure DD at every size.")] = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="With --confirm; redteam-plan if unset. Reuse it to resume.")
    ] = None,
    as_json: JsonOption = False,
    queries: flags.Queries = None,
    data_dir: flags.DataDir = None,
    device: flags.Device = None,
    memory: flags.Memory = None,
    seed: flags.Seed = None,
    samples: flags.Samples = None,
    max_tokens: flags.MaxTokens = None,
    epsilon: flags.Epsilon = None,
    run_dir: flags.RunDir = None,
    profile: flags.Profile = None,
    policy: flags.Policy = None,
    max_delta_adr: flags.MaxDeltaAdr = None,
    attacks: flags.Attacks = None,
    tasks: flags.Tasks = None,
    limit: flags.Limit = None,
    precision: flags.Precision = None,
    executor: flags.Executor = None,
    answer_cache: flags.AnswerCache = None,
    time_limit: flags.TimeLimit = None,
    prior: flags.Prior = None,
    input: flags.Input = None,
    allow_code_exec: flags.AllowCodeExec = False,
    allow_pickle: flags.AllowPickle = False,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Find the fewest bottom layers to secure. It exits 1 if there are none, and 3 if audits can't tell."""
    options = flags.given(locals())
    from redteam.planning.settings import plan_request
    from redteam.render.terminal.planning import recommendation_report

    request = plan_request(options)  # before the slow imports
    with working(allow_pickle, trust_remote_code) as observer:
        from redteam.planning.recommend import plan as make_plan

        result = make_plan(model, observer=observer, **options)
    if as_json:
        show_json(result)
    else:
        show("")
        show_result(result, recommendation_report)
        if confirm:
            show(Text(f"\nplan.json and the certificates: {request.out / 'plan'}"))
            show(Text(f"{request.auditing.out} holds near-copies of the weights. Don't share it.", "dim"))
    raise typer.Exit(result.exit_code)


def sweep(
    model: flags.Model,
    kind: Annotated[
        str | None, Option(metavar="placement|size|schemes", help="placement, unless another flag says.")
    ] = None,
    window: Annotated[int | None, Option(metavar="1|2", help="Placement: layers secured at once.")] = None,
    layers: Annotated[
        str | None, Option(metavar="0-3,8", help="Placement: where the window starts; everywhere if unset.")
    ] = None,
    secure: Annotated[
        list[str] | None, Option(metavar="SPEC", help="Size: one point. Repeat it for each.")
    ] = None,
    scheme: Annotated[
        list[str] | None,
        Option(metavar="NAME|SPEC|DIR", help="Schemes: one row. Repeat it for each; all six if unset."),
    ] = None,
    customize: Annotated[
        str | None, Option(metavar="DOMAIN", help="Also tune each point's public parts, and plot the gain.")
    ] = None,
    tuning: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE", help="A flag of `redteam customize`, as in rows=200. Repeat it for each."
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="redteam-sweep if unset. Reuse it to resume.")
    ] = None,
    as_json: JsonOption = False,
    queries: flags.Queries = None,
    data_dir: flags.DataDir = None,
    device: flags.Device = None,
    memory: flags.Memory = None,
    seed: flags.Seed = None,
    samples: flags.Samples = None,
    max_tokens: flags.MaxTokens = None,
    epsilon: flags.Epsilon = None,
    run_dir: flags.RunDir = None,
    profile: flags.Profile = None,
    policy: flags.Policy = None,
    max_delta_adr: flags.MaxDeltaAdr = None,
    attacks: flags.Attacks = None,
    tasks: flags.Tasks = None,
    limit: flags.Limit = None,
    precision: flags.Precision = None,
    executor: flags.Executor = None,
    answer_cache: flags.AnswerCache = None,
    time_limit: flags.TimeLimit = None,
    prior: flags.Prior = None,
    input: flags.Input = None,
    allow_code_exec: flags.AllowCodeExec = False,
    allow_pickle: flags.AllowPickle = False,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Run the same attacks on many partitions: by placement, by size, or by published scheme."""
    options = flags.given(locals())
    from redteam.planning.settings import sweep_request
    from redteam.render.terminal.planning import sweep_report

    request = sweep_request(options)  # before the slow imports
    with working(allow_pickle, trust_remote_code) as observer:
        from redteam.planning.sweep import sweep as run_sweep

        result = run_sweep(model, observer=observer, **options)
    if as_json:
        show_json(result)
    else:
        show("")
        show_result(result, sweep_report)
        show(Text(f"\nImages, CSV, JSON and certificates: {request.out / result.kind}"))
        show(Text(f"{request.auditing.out} holds near-copies of the weights. Don't share it.", "dim"))
    raise typer.Exit(result.exit_code)
