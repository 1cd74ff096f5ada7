"""Running a recipe on the two sides of a comparison, in turns. A side is a git revision or a Python environment."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nightbook.errors import NightbookError, UsageError
from nightbook.execute.runner import Runner
from nightbook.store.job import Job
from nightbook.store.record import RunRecord
from nightbook.store.suite import Suite
from nightbook.workflows import plan
from nightbook.workflows.nightly.judging import Watcher, execute
from nightbook.workflows.revisions.worktree import Worktree


class WrongImport(NightbookError):
    """A job did not run the code that it was meant to test."""


@dataclass(frozen=True)
class Side:
    label: str
    worktree: Worktree | None = None
    python: str | None = None

    def job(self, request: plan.Request, recipe: str) -> Job:
        suite, tree = request.suite, self.worktree
        if tree and suite.root.is_relative_to(tree.source):
            suite = Suite(tree.root / suite.root.relative_to(tree.source))
        (job,) = plan.jobs(replace(request, suite=suite, recipes=[recipe]))
        assert isinstance(job, Job)
        job.ignore_baselines, job.python = True, self.python or job.python
        if tree:
            job.paths, job.watch = tree.code_folders(), tree.modules()
        return job

    def verify(self, job: Job, record: RunRecord) -> None:
        if self.worktree is None or record.status not in ("finished", "stopped"):
            return
        root = self.worktree.root
        for module, origin in record.origins.items():
            if not Path(origin).resolve().is_relative_to(root):
                raise WrongImport(
                    f"{job.recipe} imported {module} from {origin}, and not from the revision under test. "
                    "Remove what puts that folder first on sys.path."
                )
        if not record.origins and not job.suite.is_relative_to(root):
            raise WrongImport(
                f"{job.recipe} imports nothing from {self.worktree.source}, which offers "
                f"{', '.join(job.watch) or 'no module'}. Check --repo, and build it in place with --build."
            )


def interpreter(path: Path) -> Path:
    return path / "bin" / "python" if path.is_dir() else path


def in_environment(path: Path) -> Side:
    """`path` is a Python interpreter, or the folder of a virtual environment."""
    python = str(interpreter(path).absolute())
    if subprocess.run([python, "-P", "-c", "import nightbook, ipykernel"], capture_output=True).returncode:
        raise UsageError(f"{python} cannot import nightbook and ipykernel. Install Nightbook in that environment.")
    return Side(str(path), python=python)


@dataclass(frozen=True)
class Bench:
    """Where the sides run."""

    request: plan.Request
    folder: Path
    runner: Runner
    watcher: Watcher

    def run(self, side: Side, recipe: str, name: str, number: int, calibrate: bool = False) -> RunRecord:
        """The side's run `number`, which decides its seed, in the folder `name`."""
        job = side.job(self.request, recipe)
        job = plan.reseeded(job, job.seed + number, self.folder / name / recipe)
        job.calibrate = calibrate
        record = execute(job, f"{recipe}, {side.label}, seed {job.seed}", self.runner, self.watcher)
        self.runner.raise_if_stopped()
        side.verify(job, record)
        return record

    def interleaved(self, a: Side, b: Side, recipe: str, numbers: Sequence[int]) -> tuple[list[RunRecord], ...]:
        """A B, B A, A B..., so that the machine's drift hits both alike."""
        found: dict[str, list[RunRecord]] = {"a": [], "b": []}
        for number in numbers:
            for name, side in [("a", a), ("b", b)][:: -1 if number % 2 else 1]:
                found[name].append(self.run(side, recipe, name, number, calibrate=(name, number) == ("a", 0)))
        return tuple(found.values())
