"""`nightbook import`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nightbook.cli import options
from nightbook.errors import UsageError
from nightbook.store.suite import QUICK


def import_baseline(
    context: typer.Context,
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="Make one first: nightbook new NAME --command TEXT")],
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Logs, *_factor.txt files, or their folder.")],
    higher: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A metric that is better higher.")] = None,
    lower: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A metric that is better lower.")] = None,
    profile: options.Profile = None,
    device: options.Device = None,
    reason: options.Reason = "",
    suite: options.SuiteFolder = None,
) -> None:
    """Make a recipe's baseline from Paddle's KPI files, or from logs."""
    from nightbook.machine.device import choose
    from nightbook.workflows.baselines import importing

    if both := set(higher or ()) & set(lower or ()):
        raise UsageError(f"{both.pop()} is given as both --higher and --lower. Choose one.")
    stated: dict[str, Any] = dict.fromkeys(higher or (), "higher") | dict.fromkeys(lower or (), "lower")
    found, chosen = options.find_suite(context, suite), choose(device or "auto")
    print("\n".join(importing.import_baseline(found, recipe, profile or QUICK, paths, stated, chosen, reason)))
