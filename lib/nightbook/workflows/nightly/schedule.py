"""Which recipes of a night may run side by side, and in what order they start."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nightbook.errors import NightbookError
from nightbook.execute.runner import Runner
from nightbook.machine import environment
from nightbook.store import files
from nightbook.store.baseline import RunsBaseline
from nightbook.store.job import Job
from nightbook.store.record import RunRecord
from nightbook.store.suite import Suite

SHORT = 600  # seconds; a longer recipe may need all of the memory


def arrange(jobs: Sequence[Job], runner: Runner, *, keeps_times: bool) -> list[Job]:
    """The jobs as they are to start. Where several run at a time, the longest is first, so that all end sooner.

    Short recipes share a CPU if nothing depends on their times: no speed baseline, and no series that `keeps_times`.
    """
    seconds = {job.recipe: _usual_seconds(job) for job in jobs}
    untimed = not any("speed" in job.kinds and (keeps_times or _has_speed_baseline(job)) for job in jobs)
    if untimed and len(jobs) > 1 and max(seconds.values()) <= SHORT and runner.can_share_cpu(jobs):
        jobs = [job.model_copy(update={"shares_cpu": True}) for job in jobs]
    if runner.slots(jobs) > 1:
        return sorted(jobs, key=lambda job: -seconds[job.recipe])
    return list(jobs)


def may_have_suffered(job: Job, record: RunRecord) -> bool:
    """Whether sharing the CPU can explain why a run failed: it broke a limit of speed, or lacked time or memory."""
    too_slow = any(
        metric.kind == "speed" and (metric.breach or not metric.within_limits) for metric in record.metrics.values()
    )
    starved = any(sign in record.error for sign in ("timed out", "SIGKILL", "MemoryError", "allocate memory"))
    return job.shares_cpu and (too_slow or starved)


def _usual_seconds(job: Job) -> float:
    """Infinite if no baseline says, or if the user has changed a parameter."""
    known = []
    for path in _baselines(job).glob("quality-*.json"):
        with suppress(NightbookError):  # a damaged file is reported with the verdict
            known.append(files.read(path, RunsBaseline).seconds or math.inf)
    return math.inf if job.overridden else max(known, default=math.inf)


def _has_speed_baseline(job: Job) -> bool:
    return any(_baselines(job).glob(f"speed-{environment.machine('cpu')}*.json"))


def _baselines(job: Job) -> Path:
    return Suite(job.suite).baselines(job.recipe, job.profile)
