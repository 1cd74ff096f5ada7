"""`nightbook record`."""

import sys
from typing import Annotated

import typer

from nightbook.cli import options


def record(
    context: typer.Context,
    recipes: options.Recipes = None,
    runs: Annotated[int, typer.Option(metavar="N", min=1, max=999, help="How many seeds.")] = 10,
    reason: options.Reason = "",
    profile: options.Profile = None,
    device: options.Device = None,
    parameters: options.Parameters = None,
    checks: options.Checks = None,
    require: options.Require = "",
    out: options.Out = None,
    timeout: options.Timeout = None,
    scheduler: options.Scheduler = None,
    suite: options.SuiteFolder = None,
) -> None:
    """Run several seeds of each recipe, and store them as its baseline."""
    from nightbook.cli.terminal import Terminal
    from nightbook.workflows.baselines.recording import record_baselines

    found = options.find_suite(context, suite)
    request = options.request(found, recipes, profile, device, parameters, checks, require, out, timeout, scheduler)
    with options.runner(request) as runner:
        errors = record_baselines(request, runs, reason, runner, Terminal())
    for error in errors:
        print(error, file=sys.stderr)
    raise typer.Exit(min((error.exit_code for error in errors), default=0))
