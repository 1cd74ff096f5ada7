"""Running one test several times, each with fresh fixtures, and reporting it once.

Pytest has no public way to do that. The private names here are those that its plugins for flaky tests use.
"""

from typing import Any

import pytest
from _pytest.runner import call_and_report

from nightbook.testing import TRIAL
from nightbook.testing.trial import Trial


def run(item: Any, following: pytest.Item | None) -> None:
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    trial, seconds, again = Trial(item), 0.0, True
    setattr(item, TRIAL, trial)
    broken: list[pytest.TestReport] = []  # teardowns
    while again:
        item._initrequest()
        item._report_sections.clear()
        trial.again = False
        reports = [call_and_report(item, "setup", log=False)]
        if reports[0].passed and not item.config.getoption("setuponly", False):
            reports.append(call_and_report(item, "call", log=False))
            seconds = reports[-1].duration = seconds + reports[-1].duration
        again = trial.again
        if item.session.shouldfail or item.session.shouldstop:
            following = None
        # Between the runs, the fixtures of the class, the module and the session stay.
        teardown = call_and_report(item, "teardown", log=False, nextitem=item.parent if again else following)
        if teardown.failed:
            broken.append(teardown)
    if reports[-1].failed and trial.aside:
        reports[-1].sections.append(("nightbook", trial.aside))
    for report in [*reports, next(iter(broken), teardown)]:
        item.ihook.pytest_runtest_logreport(report=report)
    delattr(item, TRIAL)
    item._request, item.funcargs = False, None
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
