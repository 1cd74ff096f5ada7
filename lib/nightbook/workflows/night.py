"""A night: every recipe, the reports of them all, and the history."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from nightbook.checks.trends import NIGHTS, Trend, trends
from nightbook.errors import NightbookError
from nightbook.execute.runner import Runner
from nightbook.report import night_pages, recipe_page
from nightbook.store import files, history, known
from nightbook.store.history import History
from nightbook.store.job import Job
from nightbook.store.known import KnownFailure
from nightbook.store.record import RunRecord
from nightbook.store.secrets import Redactor
from nightbook.store.suite import QUICK
from nightbook.store.summary import SUMMARY_FILE, RecipeVerdict, Summary, worst
from nightbook.workflows import digests, folders, plan
from nightbook.workflows.judging import Watcher, run_and_judge, unjudged

NOT_RUN = "It has not run: the night is still going on, or was cut short. To finish it: nightbook run --resume"
NOT_BEGUN = "The night has not begun: it is still being prepared, or was cut short."
GOING_ON = "The night has not ended: it is still going on, or was cut short."
GONE = "It was part of this night, and its notebook or profile is gone. Restore that, or begin another night."


def begin(request: plan.Request) -> Path:
    """Make a new night the latest. It is an error until it has ended, so an older green one never stands for it."""
    folder = folders.begin(request)
    _call_off(folder, NOT_BEGUN)
    folders.point_latest_at(folder)
    return folder


def end_in_error(folder: Path, request: plan.Request, why: str) -> None:
    """Say in a night's reports why it could not go on. If they cannot be written, none may stand as the latest."""
    try:
        _call_off(folder, Redactor(os.environ, request.parameters)(why))
    except (OSError, NightbookError):
        with suppress(OSError):
            folders.retire_latest(request.out)


def _call_off(folder: Path, why: str) -> None:
    summary = Summary(verdict="error", started=datetime.now(UTC), recipes=[])
    if (folder / SUMMARY_FILE).exists():
        summary = files.read(folder / SUMMARY_FILE, Summary)
    summary.verdict, summary.problems = "error", [why]
    night_pages.write(folder, summary)


def run(request: plan.Request, runner: Runner, watcher: Watcher, folder: Path | None = None) -> tuple[Summary, Path]:
    """Run a night in `folder`, which `begin` has made, or in a new one. It gives the summary, and the folder."""
    planned = plan.jobs(request)
    return _Night(request, folder or begin(request), datetime.now(UTC), runner, watcher).run(planned, {})


def resume(request: plan.Request, runner: Runner, watcher: Watcher) -> tuple[Summary, Path]:
    """Finish the latest night. A verdict stays only if its recipe is still run from the same code."""
    folder, request, earlier = folders.unfinished(request)
    there = request.suite.recipes()
    left = [name for name in request.recipes if plan.recipe_of(name) in there]
    planned = plan.jobs(replace(request, recipes=left)) if left or not request.recipes else []
    names = {_name(item) for item in planned}
    planned += [(found.name, GONE) for found in earlier.recipes if found.name not in names]
    judged = {found.name: found for found in earlier.recipes}
    return _Night(request, folder, earlier.started, runner, watcher).run(planned, judged)


@dataclass
class _Night:
    request: plan.Request
    folder: Path
    started: datetime
    runner: Runner
    watcher: Watcher
    verdicts: dict[str, RecipeVerdict] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    part: str = ""

    def run(self, planned: Sequence[Job | tuple[str, str]], earlier: dict[str, RecipeVerdict]) -> tuple[Summary, Path]:
        """The reports are written first with every recipe as an error, and again after each."""
        listed, self.part = known.load(self.request.suite), plan.part_of(self.request)
        jobs = self._prepare(planned, earlier)
        judge = partial(_judged, self.request, listed, self.runner, self.watcher)
        for job, (verdict, record) in self.runner.each(judge, jobs):
            self.verdicts[job.recipe], verdict.new_failures = verdict, verdict.failures
            self._use_history(partial(self._remember, job, verdict, record, job.recipe in earlier))
            self.watcher.judged(verdict)
            self._publish(GOING_ON)
        shown: list[Trend] = []
        self._use_history(lambda past: shown.extend(trends(past.series(NIGHTS), past.entries())))
        return self._publish(trends=shown), self.folder

    def _prepare(self, planned: Sequence[Job | tuple[str, str]], earlier: dict[str, RecipeVerdict]) -> list[Job]:
        """Write the pages of all that is to run, and return its jobs."""
        code = digests.of_recipes(self.request.suite, self.request.out, map(_name, planned))
        before, jobs = folders.noted_code(self.folder), []
        for item in planned:
            name, why = (item.recipe, NOT_RUN) if isinstance(item, Job) else item
            if isinstance(item, Job) and name in earlier and earlier[name].verdict != "error":
                if before.get(name) == code[name]:
                    self.verdicts[name] = earlier[name]
                    continue
                self.watcher.note(f"{name}: its code, baselines or packages have changed, so it runs again")
            self.verdicts[name] = unjudged(name, self.request.profile or QUICK, why)
            if isinstance(item, Job):
                item.folder = self.folder / name
                jobs.append(item)
        self._publish(GOING_ON)  # before the digests, or a kill would leave an old verdict with a new digest
        folders.note_code(self.folder, code, self.part)
        for name, verdict in self.verdicts.items():
            if verdict is not earlier.get(name):
                folders.clear(self.folder / name)
                recipe_page.write_unrun(self.folder / name, verdict)
        return jobs

    def _publish(self, *unfinished: str, trends: Sequence[Trend] = ()) -> Summary:
        recipes, problems = list(self.verdicts.values()), list(dict.fromkeys([*self.problems, *unfinished]))
        verdict = worst([worst(recipe.verdict for recipe in recipes), "error" if problems else "passed"])
        summary = Summary(verdict=verdict, started=self.started, recipes=recipes, problems=problems, part=self.part)
        night_pages.write(self.folder, summary, trends)
        return summary

    def _remember(self, job: Job, verdict: RecipeVerdict, record: RunRecord | None, again: bool, past: History) -> None:
        if again:
            past.forget(self.folder.name, job.recipe)
        before = past.last_failures(job.recipe, job.profile, whole=not self.part)
        verdict.new_failures = [failure for failure in verdict.failures if failure not in before]
        # What this run did not look at has not recovered.
        seen = all(history.kind_of(failure) in ("health", *job.kinds) for failure in before)
        verdict.recovered = bool(before) and seen and not verdict.failures and not job.overridden
        if record:
            past.add(self.folder.name, record, verdict, job.overridden, self.part)

    def _use_history(self, work: Callable[[History], object]) -> None:
        """A history that cannot be used is a problem of the night, which goes on."""
        try:
            with history.opened(self.folder.parent, create=True) as past:
                work(past)
        except NightbookError as error:
            self.problems.append(str(error))


def _name(item: Job | tuple[str, str]) -> str:
    return item.recipe if isinstance(item, Job) else item[0]


def _judged(
    request: plan.Request, listed: Sequence[KnownFailure], runner: Runner, watcher: Watcher, job: Job
) -> tuple[RecipeVerdict, RunRecord | None]:
    try:
        return run_and_judge(job, request, listed, runner, watcher)
    except Exception as error:  # a full disk, or a fault of ours: the other recipes still run
        why = f"Its results could not be judged or stored: {type(error).__name__}: {error}"
        return unjudged(job.recipe, job.profile, why), None
