"""The checks that need no baseline, with no notebook."""

from datetime import UTC, datetime

from nightbook import Run
from nightbook.api.hosts import Host
from nightbook.store.job import Job
from nightbook.store.record import RunRecord


def bare_run(folder):
    job = Job(suite=folder, recipe="toy", folder=folder, device="cpu")
    record = RunRecord(id="toy", recipe="toy", profile="quick", seed=0, started=datetime.now(UTC))
    return Run(record, job, {}, (), host=Host(job, {}))


def said(run):
    """The findings that are no pass."""
    return [f"{one.outcome} {one.name}: {one.message}" for one in run.record.findings.values() if one.outcome != "pass"]


def only(run):
    (finding,) = run.record.findings.values()
    return finding
