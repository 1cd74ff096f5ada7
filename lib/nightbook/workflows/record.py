"""Recording baselines: run several seeds of each recipe, and store them."""

import os
from pathlib import Path

from nightbook.errors import NightbookError, UsageError
from nightbook.execute.local import INTERRUPTED
from nightbook.report import recipe_page
from nightbook.store.job import Job
from nightbook.store.secrets import Redactor
from nightbook.workflows import plan, storing
from nightbook.workflows.judging import Watcher, execute

STORED_KINDS = ("replay", "quality", "speed")


def record(request: plan.Request, runs: int, reason: str, watcher: Watcher) -> list[NightbookError]:
    """Record each recipe, and return what stopped some. One that fails keeps its baselines, and stops no other."""
    planned = plan.jobs(request)
    if not set(request.kinds) & set(STORED_KINDS):
        raise UsageError(f"Only {', '.join(STORED_KINDS)} have baselines. Name one of them in --checks.")
    folder, errors = plan.new_folder(request.out, "record_"), []
    for item in planned:
        try:
            if not isinstance(item, Job):
                raise NightbookError(item[1])
            _record(item, folder / item.recipe, request, runs, reason, watcher)
        except NightbookError as error:
            errors.append(error)
    return errors


def _record(job: Job, folder: Path, request: plan.Request, runs: int, reason: str, watcher: Watcher) -> None:
    if set(job.kinds) <= {"health", "replay"}:
        runs = 1  # a trace does not depend on the seed
    records = []
    for number in range(runs):
        seeded = plan.reseeded(job, job.seed + number, folder / f"seed-{job.seed + number}")
        seeded.recording, seeded.calibrate = True, number == 0
        if number > 1 and "speed" not in job.kinds:  # two seeds show that the trace is the same in every process
            seeded.kinds = [kind for kind in job.kinds if kind != "replay"]
        records.append(execute(seeded, f"{job.recipe}, run {number + 1} of {runs}", watcher))
        recipe_page.redact_notebook(seeded.folder, Redactor(os.environ, job.parameters))
        if records[-1].error == INTERRUPTED:
            raise KeyboardInterrupt
        try:
            storing.require_healthy(records[-1])
        except NightbookError as error:
            raise type(error)(f"{error}\nNothing was stored for it. Its runs are in {folder}") from error
    with storing.lock(request.suite):
        change = storing.prepare(request.suite, records, job.kinds, reason, add=False)
        for line in change.apply():
            watcher.note(line)
    if change.refusal:
        raise NightbookError(change.refusal)
    stored = {path.stem.partition("-")[0] for path in change.documents}
    if missing := [kind for kind in request.require if kind in STORED_KINDS and kind not in stored]:
        raise NightbookError(f"{missing[0]} is required, but {job.recipe} measured nothing of that kind.")
    if request.recipes and not stored:
        raise NightbookError(f"{job.recipe} measured nothing of those kinds to store. Call run.replay or run.result.")
