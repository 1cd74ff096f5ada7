"""A checkout of our own. It is a clone that borrows the user's objects, so nothing of theirs is written to."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nightbook.errors import NightbookError, UsageError
from nightbook.store.suite import CODE_FOLDERS
from nightbook.workflows.cron import run_first

# In a hook these are set, and would point our commands at the user's repository.
_REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def git(folder: Path, *arguments: str, check: bool = True) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _REDIRECTS} | {"LC_ALL": "C"}
    command = ["git", "-C", str(folder), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode and check:
        raise NightbookError(f"git {arguments[0]} failed in {folder}: {done.stderr.strip()}")
    return done.stdout.strip()


def repository(folder: Path) -> Path:
    if not (top := git(folder, "rev-parse", "--show-toplevel", check=False)):
        raise UsageError(f"{folder} is not in a git repository. Name one with --repo DIR.")
    return Path(top).resolve()


def commit_of(folder: Path, revision: str) -> str:
    """The commit that `revision` names; empty if it names none."""
    return git(folder, "rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}", check=False)


@dataclass(frozen=True)
class Worktree:
    source: Path
    root: Path
    build: str  # a shell command to run in it after each checkout

    def switch(self, commit: str) -> None:
        git(self.root, "checkout", "--quiet", "--force", "--detach", commit)
        if self.build:
            run_first(self.build, self.root)

    def code_folders(self) -> list[Path]:
        return [self.root / name for name in (*CODE_FOLDERS, "python") if (self.root / name).is_dir()]

    def modules(self) -> list[str]:
        """The packages and modules that it offers."""
        found = (path for folder in self.code_folders() for path in folder.iterdir())
        return sorted({path.stem for path in found if path.suffix == ".py" or (path / "__init__.py").exists()})


@contextmanager
def cloned(source: Path, build: str = "") -> Iterator[Worktree]:
    with tempfile.TemporaryDirectory(prefix="nightbook-") as scratch:
        root = Path(scratch).resolve() / source.name
        git(source, "clone", "--quiet", "--shared", "--no-checkout", str(source), str(root))
        yield Worktree(source, root, build)
