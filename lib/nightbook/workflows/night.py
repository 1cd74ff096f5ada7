"""A night: every recipe in turn, and the reports of them all."""

from datetime import UTC, datetime
from pathlib import Path

from nightbook.report import night_pages, recipe_page
from nightbook.store.job import Job
from nightbook.store.suite import QUICK
from nightbook.store.summary import RecipeVerdict, Summary, worst
from nightbook.workflows import plan
from nightbook.workflows.judging import Watcher, run_and_judge, unjudged

LATEST = "latest"
NOT_RUN = "It has not run: the night is still going on, or was cut short."


def run(request: plan.Request, watcher: Watcher) -> tuple[Summary, Path]:
    """The summary, and the night's folder.

    The reports are written first with every recipe as an error, and again after each. So a night that is killed
    never leaves an older green one as the latest.
    """
    planned = plan.jobs(request)
    folder, started = plan.new_folder(request.out), datetime.now(UTC)
    verdicts: dict[str, RecipeVerdict] = {}
    for item in planned:
        recipe, why = (item.recipe, NOT_RUN) if isinstance(item, Job) else item
        verdicts[recipe] = unjudged(recipe, request.profile or QUICK, why)
        recipe_page.write_unrun(folder / recipe, verdicts[recipe])

    def publish() -> Summary:
        recipes = list(verdicts.values())
        summary = Summary(verdict=worst(recipe.verdict for recipe in recipes), started=started, recipes=recipes)
        night_pages.write(folder, summary)
        return summary

    summary = publish()
    _point_latest_at(folder)
    for job in (item for item in planned if isinstance(item, Job)):
        job.folder, interrupted = folder / job.recipe, False
        try:
            verdicts[job.recipe], interrupted = run_and_judge(job, request, watcher)
        except Exception as error:  # a full disk, or a fault of ours: the other recipes still run
            verdicts[job.recipe].message = f"Its results could not be judged or stored: {type(error).__name__}: {error}"
        watcher.judged(verdicts[job.recipe])
        summary = publish()
        if interrupted:
            break
    return summary, folder


def _point_latest_at(folder: Path) -> None:
    draft = folder.with_name(f".{folder.name}.link")
    draft.symlink_to(folder.name, target_is_directory=True)
    draft.replace(folder.with_name(LATEST))
