"""`nightbook cron`."""

from typing import Annotated

import typer

from nightbook.cli import options


def cron(
    context: typer.Context,
    recipes: options.Recipes = None,
    at: Annotated[str, typer.Option(metavar="WHEN", help="HH:MM, or cron's five fields.")] = "02:00",
    before: options.Before = None,
    profile: options.Profile = None,
    device: options.Device = None,
    parameters: options.Parameters = None,
    checks: options.Checks = None,
    require: options.Require = "",
    out: options.Out = None,
    timeout: options.Timeout = None,
    scheduler: options.Scheduler = None,
    notify: options.Notify = None,
    report_url: options.ReportUrl = None,
    heartbeat: options.Heartbeat = None,
    keep: options.Keep = 30,
    suite: options.SuiteFolder = None,
) -> None:
    """Print a crontab line that runs the suite every night, and is quiet when it passes."""
    from nightbook.machine.device import usual_device
    from nightbook.store.parameters import anchored
    from nightbook.workflows import plan
    from nightbook.workflows.nightly import cron
    from nightbook.workflows.nightly.notify import Notifier

    found = options.find_suite(context, suite)
    request = options.request(found, recipes, profile, device, parameters, checks, require, out, timeout)
    plan.jobs(request)  # what would be refused at night is refused now
    Notifier(notify or (), heartbeat, report_url).verify()
    if device in (None, "auto") and not scheduler:
        device = usual_device()
    given = {
        "device": device,
        "profile": profile,
        "checks": checks,
        "require": require,
        "out": out and out.absolute(),
        "timeout": timeout,
        "scheduler": scheduler,
        "before": before,
        "report-url": report_url,
        "heartbeat": heartbeat,
        "keep": keep,
    }
    arguments = [*request.recipes, "--quiet"]
    arguments += [word for name, value in given.items() if value for word in (f"--{name}", str(value))]
    arguments += [word for url in notify or () for word in ("--notify", url)]
    arguments += [word for name, value in request.parameters.items() for word in ("-p", name, anchored(name, value))]
    print(cron.line(at, found.root, arguments))
