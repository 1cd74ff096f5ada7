"""`known_failures.yaml`: failures that are accepted for a while, so that they do not hide new ones."""

from datetime import date
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from nightbook.errors import UsageError, unknown
from nightbook.store.files import FORMAT, Model
from nightbook.store.suite import Suite

KNOWN_FILE = "known_failures.yaml"
MAX_BYTES = 2**20
_SHAPE = "Give a list whose entries have recipe, check, reason and expires (as 2031-12-31)."

Text = Annotated[str, Field(min_length=1)]


class KnownFailure(Model):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, coerce_numbers_to_str=True)

    recipe: Text
    check: Text  # a check's name, or `kind: name`
    reason: Text
    expires: Annotated[date, BeforeValidator(str)]  # the last day on which it holds
    profile: str = ""  # empty for all
    matching: str = ""  # words that the failure's message must have


def load(suite: Suite) -> list[KnownFailure]:
    path = suite.root / KNOWN_FILE
    if not path.exists():
        return []
    entries = [_entry(path, number, entry) for number, entry in enumerate(_listed(path), 1) if entry is not None]
    recipes = suite.recipes()
    for entry in entries:
        if entry.recipe not in recipes:
            raise UsageError(f"{path}: {unknown('recipe', entry.recipe, recipes)}")
    return entries


def _listed(path: Path) -> list[Any]:
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of 1 MiB. Remove the entries that have expired.")
    try:
        content = yaml.safe_load(path.read_bytes()) or []
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path} is not valid YAML. Put text that has a colon in quotes. {error}") from error
    if isinstance(content, dict) and "failures" in content:
        if str(content.get("format", FORMAT)) != str(FORMAT):
            raise UsageError(f"{path} has format {content['format']}; this release reads {FORMAT}. Upgrade Nightbook.")
        content = content["failures"] or []
    if not isinstance(content, list):
        raise UsageError(f"{path} is not a list. {_SHAPE}")
    return content


def _entry(path: Path, number: int, entry: Any) -> KnownFailure:
    try:
        lowered = {str(key).lower(): value for key, value in entry.items()} if isinstance(entry, dict) else entry
        return KnownFailure.model_validate(lowered)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(
            f"{path}, entry {number}, {''.join(map(str, first['loc']))}: {first['msg']}. {_SHAPE}"
        ) from error
