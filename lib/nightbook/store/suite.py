"""A suite: a folder with `notebooks/`, their profiles, and `baselines/`."""

import glob
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nightbook.errors import UsageError, unknown
from nightbook.store import notebooks, parameters, values

SUITE_VARIABLE = "NIGHTBOOK_SUITE"
QUICK = "quick"
CODE_FOLDERS = ("lib", "src", ".")
_PROFILE_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Suite:
    root: Path

    @classmethod
    def find(cls, given: Path | None = None) -> "Suite":
        """The suite at `given`, at NIGHTBOOK_SUITE, or around the working directory."""
        named = given or os.environ.get(SUITE_VARIABLE)
        places = [Path(named).expanduser()] if named else [Path.cwd(), *Path.cwd().parents]
        for place in places:
            if (place / "notebooks").is_dir():
                return cls(place.resolve())
        raise UsageError(f"{places[0]} has no notebooks/ folder. Give --suite DIR, or make one: nightbook init DIR")

    @classmethod
    def holding(cls, recipe: str) -> "Suite":
        """The suite of a notebook that runs by itself. The last resort is the checkout that we are installed from."""
        if os.environ.get(SUITE_VARIABLE):
            return cls.find()
        for place in [Path.cwd(), *Path.cwd().parents, Path(__file__).resolve().parents[3]]:
            if cls(place).notebook(recipe).exists():
                return cls(place)
        raise UsageError(
            f"Cannot find notebooks/{recipe}.ipynb or .py. Give nightbook.start the notebook's file name, "
            f"and run in its suite or set {SUITE_VARIABLE}."
        )

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    def notebook(self, recipe: str) -> Path:
        """A recipe's file, which need not exist."""
        notebook, text = (self.root / "notebooks" / f"{recipe}{end}" for end in (notebooks.NOTEBOOK, notebooks.TEXT))
        if not self._is_text_recipe(text, beside_notebook=notebook.exists()):
            return notebook
        with suppress(ValueError):  # a damaged notebook is reported when it is read
            return text if not notebook.exists() or notebooks.are_paired(notebook, text) else notebook
        return notebook

    def code_folders(self) -> list[Path]:
        """Where a recipe may import the user's own code from."""
        return [self.root / name for name in ("notebooks", *CODE_FOLDERS) if (self.root / name).is_dir()]

    def baselines(self, recipe: str, profile: str) -> Path:
        return self.root / "baselines" / recipe / profile

    def recipes(self) -> list[str]:
        """Notebooks with a parameters cell, a `nightbook.start` or a baseline.

        An unreadable notebook counts too, so that a night reports it.
        """
        folder, watched = self.root / "notebooks", set(self.with_baseline())
        names = {path.stem for path in folder.glob("[!.]*.py") if self._is_text_recipe(path)}
        for path in folder.glob("[!.]*.ipynb"):
            with suppress(UsageError):
                code = notebooks.code_of(path)
                if not (path.stem in watched or code.parameters is not None or code.starts()):
                    continue
            names.add(path.stem)
        return sorted(names)

    def profiles(self, recipe: str) -> list[str]:
        return [QUICK, *sorted({path.parent.name for path in self.profile_files(recipe)} - {QUICK})]

    def with_profile(self, profile: str) -> list[str]:
        return [name for name in self.recipes() if profile in self.profiles(name)]

    def profile_files(self, recipe: str = "") -> list[Path]:
        """Those of one recipe, or of all."""
        found = (self.root / "notebooks" / "profiles").glob(f"*/{glob.escape(recipe) or '[!.]*'}.*")
        return sorted(path for path in found if path.suffix.lower() in _PROFILE_SUFFIXES and recipe in ("", path.stem))

    def with_baseline(self, profile: str | None = None) -> list[str]:
        """The names that have a baseline, of `profile` or of any. Their notebooks may be gone."""
        found = (self.root / "baselines").glob("[!.]*/*/*.json")
        return sorted({path.parents[1].name for path in found if profile in (None, path.parent.name)})

    def source(self, recipe: str) -> str:
        """All of a notebook's code."""
        return self._code(recipe).source

    def defaults(self, recipe: str) -> dict[str, Any]:
        """The parameters cell, which is the `quick` profile."""
        try:
            return parameters.defaults_in(self._code(recipe).parameters or "")
        except SyntaxError as error:
            raise UsageError(f"The parameters cell of {recipe} is not valid Python ({error}). Correct it.") from error

    def profile(self, recipe: str, profile: str) -> dict[str, Any]:
        """The parameters that a profile sets."""
        if profile not in self.profiles(recipe):
            raise unknown(f"profile of {recipe}", profile, self.profiles(recipe))
        paths = [path for path in self.profile_files(recipe) if path.parent.name == profile]
        if not paths:
            return {}
        if len(paths) > 1:
            raise UsageError(f"{paths[0]} and {paths[1].name} are both the profile {profile} of {recipe}. Keep one.")
        (path,) = paths
        try:
            given = values.read_yaml(path.read_bytes()) or {}
        except yaml.YAMLError as error:
            raise UsageError(f"{path} is not valid YAML. Correct it: {error}") from error
        if not isinstance(given, dict):
            raise UsageError(f"{path} must have one 'name: value' a line.")
        given.pop("profile", None)  # the folder's name decides
        return parameters.converted(given, self.defaults(recipe), recipe)

    def settings(self, recipe: str, profile: str) -> dict[str, Any]:
        """All parameters, as a profile has them. One that has no file changes nothing."""
        return self.defaults(recipe) | (self.profile(recipe, profile) if profile in self.profiles(recipe) else {})

    def option(self) -> list[str]:
        """What a command needs to find this suite from here."""
        with suppress(UsageError):
            if self.find() == self:
                return []
        return ["--suite", str(self.root)]

    def _code(self, recipe: str) -> notebooks.Code:
        path = self.notebook(recipe)
        code, text = notebooks.code_of(path), path.with_suffix(notebooks.TEXT)
        if path == text:
            if re.search(rf"^\s*(import|from) {re.escape(recipe)}\b", code.source, re.MULTILINE):
                raise UsageError(f"{path} would import itself in place of your module {recipe}. Rename the recipe.")
        elif self._is_text_recipe(text, beside_notebook=True) and (
            notebooks.code_of(text).source.split() != code.source.split()
        ):
            raise UsageError(
                f"{path} and {text.name} are both the recipe {recipe}, and their code differs. Remove one, or pair "
                f"them: jupytext --set-formats ipynb,py:percent {path.name}"
            )
        return code

    def _is_text_recipe(self, path: Path, *, beside_notebook: bool = False) -> bool:
        watched = not beside_notebook and any((self.root / "baselines" / path.stem).glob("*/*.json"))
        return notebooks.is_text_recipe(path, has_baseline=watched)
