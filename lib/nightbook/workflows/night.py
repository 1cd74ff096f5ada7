"""A night: every recipe, the reports of them all, and the history."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from nightbook.checks.trends import NIGHTS, Trend, trends
from nightbook.errors import NightbookError
from nightbook.execute.runner import Runner
from nightbook.report import night_pages, recipe_page
from nightbook.store import history, known
from nightbook.store.job import Job
from nightbook.store.known import KnownFailure
from nightbook.store.record import RunRecord
from nightbook.store.suite import QUICK
from nightbook.store.summary import RecipeVerdict, Summary, worst
from nightbook.workflows import folders, plan
from nightbook.workflows.judging import Watcher, run_and_judge, unjudged

NOT_RUN = "It has not run: the night is still going on, or was cut short. To finish it: nightbook run --resume"


def run(request: plan.Request, runner: Runner, watcher: Watcher, resume: bool = False) -> tuple[Summary, Path]:
    """The summary, and the night's folder.

    The reports are written first with every recipe as an error, and again after each. So a night that is killed
    never leaves an older green one as the latest.
    """
    started, finished = datetime.now(UTC), {}
    if resume:
        folder, request, earlier = folders.unfinished(request)
        started, finished = (
            earlier.started,
            {found.name: found for found in earlier.recipes if found.verdict != "error"},
        )
    planned, listed = plan.jobs(request), known.load(request.suite)
    if not resume:
        folder = folders.begin(request)
    verdicts: dict[str, RecipeVerdict] = {}
    for item in planned:
        recipe, why = (item.recipe, NOT_RUN) if isinstance(item, Job) else item
        verdicts[recipe] = finished.get(recipe) or unjudged(recipe, request.profile or QUICK, why)
        if recipe not in finished:
            folders.clear(folder / recipe)
            recipe_page.write_unrun(folder / recipe, verdicts[recipe])
    problems: list[str] = []

    def publish(shown: Sequence[Trend] = ()) -> Summary:
        recipes = list(verdicts.values())
        verdict = worst(recipe.verdict for recipe in recipes)
        verdict = worst([verdict, "error"]) if problems else verdict
        summary = Summary(verdict=verdict, started=started, recipes=recipes, problems=list(dict.fromkeys(problems)))
        night_pages.write(folder, summary, shown)
        return summary

    publish()
    folders.point_latest_at(folder)
    jobs = [item for item in planned if isinstance(item, Job) and item.recipe not in finished]
    for job in jobs:
        job.folder = folder / job.recipe
    for job, (verdict, record) in runner.each(partial(_judged, request, listed, runner, watcher), jobs):
        verdicts[job.recipe], verdict.new_failures = verdict, verdict.failures
        try:
            _remember(folder, job, verdict, record)
        except NightbookError as error:
            problems.append(str(error))
        watcher.judged(verdict)
        publish()
    shown: list[Trend] = []
    try:
        with history.opened(folder.parent, create=True) as past:
            shown = trends(past.series(NIGHTS), past.entries())
    except NightbookError as error:
        problems.append(str(error))
    return publish(shown), folder


def _judged(
    request: plan.Request, listed: Sequence[KnownFailure], runner: Runner, watcher: Watcher, job: Job
) -> tuple[RecipeVerdict, RunRecord | None]:
    try:
        return run_and_judge(job, request, listed, runner, watcher)
    except Exception as error:  # a full disk, or a fault of ours: the other recipes still run
        why = f"Its results could not be judged or stored: {type(error).__name__}: {error}"
        return unjudged(job.recipe, job.profile, why), None


def _remember(folder: Path, job: Job, verdict: RecipeVerdict, record: RunRecord | None) -> None:
    with history.opened(folder.parent, create=True) as past:
        before = past.last_failures(job.recipe, job.profile)
        verdict.new_failures = [failure for failure in verdict.failures if failure not in before]
        verdict.recovered = bool(before) and not verdict.failures and not job.overridden
        if record:
            past.add(folder.name, record, verdict, job.overridden)
