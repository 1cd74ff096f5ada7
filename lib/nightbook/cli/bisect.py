"""`nightbook bisect`."""

from typing import Annotated

import typer

from nightbook.cli import options
from nightbook.errors import NightbookError


def bisect(
    context: typer.Context,
    recipe: Annotated[str, typer.Argument(metavar="RECIPE")],
    good: Annotated[str, typer.Option(metavar="REV", help="A revision from before the change.")],
    bad: Annotated[str, typer.Option(metavar="REV", help="One that has it.")] = "HEAD",
    repo: options.Repo = None,
    build: options.Build = "",
    runs: Annotated[int, typer.Option(metavar="N", min=2, max=999, help="Seeds at each end, if metrics decide.")] = 5,
    profile: options.Profile = None,
    device: options.Device = None,
    parameters: options.Parameters = None,
    checks: options.Checks = None,
    out: options.Out = None,
    timeout: options.Timeout = None,
    suite: options.SuiteFolder = None,
) -> None:
    """Find the commit that changed a recipe's computation, quality or speed."""
    from nightbook.cli.terminal import Terminal
    from nightbook.workflows.revisions.bisect import Search
    from nightbook.workflows.revisions.bisect import bisect as find

    found = options.find_suite(context, suite)
    request = options.request(found, [recipe], profile, device, parameters, checks, "", out, timeout)
    with options.runner(request) as runner:
        finding = find(Search(recipe, good, bad, repo or found.root, build, runs), request, runner, Terminal())
    if len(finding.suspects) > 1:
        listed = "\n  ".join(finding.suspects)
        raise NightbookError(
            f"Commits that cannot run are in the way. Read these, one of which is the first bad:\n  {listed}"
        )
    print(f"The first bad commit is {finding.suspects[0]}\n  {finding.symptom}")
