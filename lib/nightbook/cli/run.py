"""`nightbook run`."""

import os
import sys
from itertools import chain
from typing import TYPE_CHECKING, Annotated

import typer

from nightbook.cli import options
from nightbook.errors import NightbookError

if TYPE_CHECKING:
    from nightbook.workflows.plan import Request

_BEFORE_DONE = "NIGHTBOOK_BEFORE_DONE"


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
    scheduler: options.Scheduler = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish the latest night; its verdicts stay.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print nothing if the night passes.")] = False,
    before: options.Before = None,
    notify: options.Notify = None,
    report_url: options.ReportUrl = None,
    heartbeat: options.Heartbeat = None,
    keep: options.Keep = 30,
    suite: options.SuiteFolder = None,
) -> None:
    """Run recipes, judge them against their baselines, and write the reports."""
    from nightbook.cli.terminal import Terminal
    from nightbook.store.summary import EXIT_CODES
    from nightbook.workflows import folders, night
    from nightbook.workflows.notify import Notifier

    notifier, terminal = Notifier(notify or (), heartbeat, report_url), Terminal(quiet)
    try:
        found = options.find_suite(context, suite)
        request = options.request(found, recipes, profile, device, parameters, checks, require, out, timeout)
        with folders.only_night(request.out):
            if before and not os.environ.pop(_BEFORE_DONE, ""):
                _prepare_and_start_again(before, request)
            with options.runner(scheduler, request) as runner:
                summary, folder = night.run(request, runner, terminal, resume)
            folders.prune(request.out, keep)
    except (Exception, KeyboardInterrupt) as error:
        for line in notifier.trouble(str(error) or "The night was interrupted."):
            print(line, file=sys.stderr)
        raise
    terminal.table(summary, folder / "index.html")
    for line in chain(notifier.night(summary, folder), () if runner.stop.is_set() else notifier.beat()):
        print(line, file=sys.stderr)
    raise typer.Exit(EXIT_CODES[summary.verdict])


def _prepare_and_start_again(command: str, request: "Request") -> None:
    """The command may replace our own code, so a new process runs the night."""
    from nightbook.workflows.cron import run_first

    run_first(command, request.suite.root)
    try:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_BEFORE_DONE: "1"})
    except OSError as error:
        raise NightbookError(f"After --before, {sys.executable} cannot start: {error}. Repair it.") from error
