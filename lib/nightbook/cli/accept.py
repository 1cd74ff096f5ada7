"""`nightbook accept`."""

from pathlib import Path
from typing import Annotated

import typer

from nightbook.cli import options


def accept(
    context: typer.Context,
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="A night's folder, a recipe's, or a run.json.")],
    add: Annotated[bool, typer.Option("--add", help="Add to the stored runs, and do not replace them.")] = False,
    reason: options.Reason = "",
    suite: options.SuiteFolder = None,
) -> None:
    """Store finished runs as the baseline."""
    from nightbook.workflows.accept import accept as accept_runs

    print("\n".join(accept_runs(options.find_suite(context, suite), runs, reason, add)))
