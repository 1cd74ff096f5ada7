"""`nightbook run`."""

import typer

from nightbook.cli import options


def run(
    context: typer.Context,
    recipes: options.Recipes = None,
    profile: options.Profile = None,
    device: options.Device = None,
    parameters: options.Parameters = None,
    checks: options.Checks = None,
    require: options.Require = "",
    out: options.Out = None,
    timeout: options.Timeout = None,
    suite: options.SuiteFolder = None,
) -> None:
    """Run recipes, judge them against their baselines, and write the reports."""
    from nightbook.cli.terminal import Terminal, interrupts_as_errors
    from nightbook.store.summary import EXIT_CODES
    from nightbook.workflows import night

    found, terminal = options.find_suite(context, suite), Terminal()
    request = options.request(found, recipes, profile, device, parameters, checks, require, out, timeout)
    with interrupts_as_errors():
        summary, folder = night.run(request, terminal)
    terminal.table(summary, folder / "index.html")
    raise typer.Exit(EXIT_CODES[summary.verdict])
