"""`nightbook accept`."""

from pathlib import Path
from typing import Annotated

import typer

from nightbook.cli import options
from nightbook.errors import UsageError
from nightbook.store.suite import QUICK


def accept(
    context: typer.Context,
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN...", help="A night's folder, a recipe's, or a run.json. With --nights: recipes."),
    ] = None,
    add: Annotated[bool, typer.Option("--add", help="Add to the stored runs, and do not replace them.")] = False,
    force: Annotated[bool, typer.Option("--force", help="With --add: also runs that fail against them.")] = False,
    reason: options.Reason = "",
    checks: Annotated[str | None, typer.Option(metavar="KIND,...", help="Store only these baselines.")] = None,
    nights: Annotated[int | None, typer.Option(metavar="N", min=1, help="Store the last N passing nights.")] = None,
    profile: options.Profile = None,
    out: options.Out = None,
    suite: options.SuiteFolder = None,
) -> None:
    """Store finished runs, or recent nights, as the baseline."""
    from nightbook.workflows.baselines.accept import accept as accept_runs
    from nightbook.workflows.baselines.accept import accept_nights

    found, kinds = options.find_suite(context, suite), options.kinds(checks)
    if nights:
        lines = accept_nights(found, out or found.runs, runs or (), profile or QUICK, nights, reason, add, kinds)
    elif runs:
        lines = accept_runs(found, [Path(run) for run in runs], reason, add, kinds, force)
    else:
        raise UsageError("Name the runs to accept, such as runs/latest, or give --nights N.")
    print("\n".join(lines))
