"""A suite: a folder with `notebooks/`, their profiles, and `baselines/`."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nightbook.errors import UsageError, unknown
from nightbook.store import parameters

SUITE_VARIABLE = "NIGHTBOOK_SUITE"
QUICK = "quick"
CODE_FOLDERS = ("lib", "src", ".")
_IMPORTS = re.compile(r"\bimport\b[^#\n]*\bnightbook as (\w+)|\bfrom nightbook import\b[^#]*?\b(start)\b(?: as (\w+))?")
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
            f"Cannot find notebooks/{recipe}.ipynb. Give nightbook.start the notebook's file name, "
            f"and run in its suite or set {SUITE_VARIABLE}."
        )

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    def notebook(self, recipe: str) -> Path:
        return self.root / "notebooks" / f"{recipe}.ipynb"

    def code_folders(self) -> list[Path]:
        """Where a recipe may import the user's own code from."""
        return [self.root / name for name in ("notebooks", *CODE_FOLDERS) if (self.root / name).is_dir()]

    def baselines(self, recipe: str, profile: str) -> Path:
        return self.root / "baselines" / recipe / profile

    def recipes(self) -> list[str]:
        """Notebooks with a parameters cell, a `nightbook.start` or a baseline.

        An unreadable one counts, lest it be passed over.
        """
        names, watched = [], self.with_baseline()
        for path in sorted((self.root / "notebooks").glob("[!.]*.ipynb")):
            try:
                is_recipe = path.stem in watched or bool(self._parameter_cells(path.stem)) or self._starts(path.stem)
            except UsageError:
                is_recipe = True
            if is_recipe:
                names.append(path.stem)
        return names

    def profiles(self, recipe: str) -> list[str]:
        return [QUICK, *sorted({path.parent.name for path in self.profile_files() if path.stem == recipe} - {QUICK})]

    def profile_files(self) -> list[Path]:
        found = (self.root / "notebooks" / "profiles").glob("*/[!.]*")
        return sorted(path for path in found if path.suffix.lower() in _PROFILE_SUFFIXES)

    def with_baseline(self, profile: str | None = None) -> list[str]:
        """The names that have a baseline, of `profile` or of any. Their notebooks may be gone."""
        found = (self.root / "baselines").glob("[!.]*/*/*.json")
        return sorted({path.parents[1].name for path in found if profile in (None, path.parent.name)})

    def source(self, recipe: str) -> str:
        """All of a notebook's code."""
        return "\n".join("".join(cell["source"]) for cell in self._code_cells(recipe))

    def defaults(self, recipe: str) -> dict[str, Any]:
        """The parameters cell, which is the `quick` profile."""
        cells = self._parameter_cells(recipe)
        if not cells:
            return {}
        try:
            return parameters.defaults_in("".join(cells[0]["source"]))
        except SyntaxError as error:
            raise UsageError(f"The parameters cell of {recipe} is not valid Python ({error}). Correct it.") from error

    def profile(self, recipe: str, profile: str) -> dict[str, Any]:
        """The parameters that a profile sets."""
        if profile not in self.profiles(recipe):
            raise unknown(f"profile of {recipe}", profile, self.profiles(recipe))
        paths = [path for path in self.profile_files() if (path.parent.name, path.stem) == (profile, recipe)]
        if not paths:
            return {}
        if len(paths) > 1:
            raise UsageError(f"{paths[0]} and {paths[1].name} are both the profile {profile} of {recipe}. Keep one.")
        (path,) = paths
        try:
            values = yaml.safe_load(path.read_bytes()) or {}
        except yaml.YAMLError as error:
            raise UsageError(f"{path} is not valid YAML. Correct it: {error}") from error
        if not isinstance(values, dict):
            raise UsageError(f"{path} must have one 'name: value' a line.")
        values.pop("profile", None)  # the folder's name decides
        return parameters.converted(values, self.defaults(recipe), recipe)

    def settings(self, recipe: str, profile: str) -> dict[str, Any]:
        """All parameters, as a profile has them. One that has no file changes nothing."""
        return self.defaults(recipe) | (self.profile(recipe, profile) if profile in self.profiles(recipe) else {})

    def option(self) -> list[str]:
        """What a command needs to find this suite from here."""
        with suppress(UsageError):
            if self.find() == self:
                return []
        return ["--suite", str(self.root)]

    def _starts(self, recipe: str) -> bool:
        source, calls = self.source(recipe), [r"nightbook\.start"]
        for module, start, alias in _IMPORTS.findall(source):
            calls.append(rf"{module}\.start" if module else alias or start)
        return bool(re.search(rf"^[^#\n]*\b({'|'.join(calls)})\(", source, re.MULTILINE))

    def _parameter_cells(self, recipe: str) -> list[dict[str, Any]]:
        return [cell for cell in self._code_cells(recipe) if "parameters" in cell.get("metadata", {}).get("tags", [])]

    def _code_cells(self, recipe: str) -> list[dict[str, Any]]:
        path = self.notebook(recipe)
        try:
            return [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} cannot be read as a notebook ({error}). Restore it, or remove it.") from error
