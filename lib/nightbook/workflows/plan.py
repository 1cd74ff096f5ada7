"""From what was asked for to jobs. All that can be refused is refused here, before anything runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nightbook.errors import UsageError, unknown
from nightbook.store import parameters
from nightbook.store.job import DEADLINE, Job
from nightbook.store.record import KINDS, Kind
from nightbook.store.suite import QUICK, Suite

MAX_SEED = 2**32 - 1000


@dataclass(frozen=True)
class Request:
    suite: Suite
    out: Path
    recipes: Sequence[str] = ()  # none: all that have the profile
    profile: str | None = None
    device: str | None = None
    parameters: dict[str, str] = field(default_factory=dict)
    kinds: Sequence[Kind] = KINDS
    require: Sequence[Kind] = ()
    timeout: float | None = None


def kinds_in(text: str) -> list[Kind]:
    """The kinds of check in a comma-separated list."""
    names = text.lower().replace(",", " ").split()
    for name in names:
        if name not in KINDS:
            raise unknown("kind of check", name, KINDS)
    return [kind for kind in KINDS if kind in names]


def jobs(request: Request) -> list[Job | tuple[str, str]]:
    """A job for each recipe, with a folder yet to be set.

    A recipe that was not named and cannot be read gives its name and the reason, so that it does not stop the rest.
    """
    suite, profile = request.suite, request.profile or request.parameters.get("profile", QUICK)
    if not request.kinds:
        raise UsageError(f"--checks names no kind of check. Choose from: {', '.join(KINDS)}.")
    if left_out := [kind for kind in request.require if kind not in (*request.kinds, "health")]:
        raise UsageError(f"{left_out[0]} is required, but --checks leaves it out. Add it there.")
    settings: dict[str, tuple[dict[str, Any], dict[str, Any]] | str] = {}
    for recipe in _recipes(request, profile):
        try:
            settings[recipe] = suite.defaults(recipe), suite.profile(recipe, profile)
        except UsageError as error:
            if request.recipes:
                raise
            settings[recipe] = str(error)
    known = {name for found in settings.values() if not isinstance(found, str) for name in found[0]}
    for name in request.parameters:
        if name not in known:
            raise unknown("parameter", name, known)
    return [
        (recipe, found) if isinstance(found, str) else _job(request, recipe, profile, *found)
        for recipe, found in settings.items()
    ]


def reseeded(job: Job, seed: int, folder: Path) -> Job:
    given = job.parameters | ({"seed": seed} if "seed" in job.parameters else {})
    return job.model_copy(update={"seed": seed, "parameters": given, "folder": folder})


def _recipes(request: Request, profile: str) -> list[str]:
    suite, known = request.suite, request.suite.recipes()
    if not known:
        raise UsageError(f"{suite.root / 'notebooks'} has no recipe. Add one: nightbook new NAME")
    named = list(dict.fromkeys(Path(name).name.removesuffix(".ipynb") for name in request.recipes))
    for name in named:
        if name not in known:
            raise unknown("recipe", name, known)
    chosen = named or [name for name in known if profile in suite.profiles(name)]
    if not chosen:
        raise unknown("profile", profile, {found for name in known for found in suite.profiles(name)})
    return chosen


def _job(request: Request, recipe: str, profile: str, defaults: dict[str, Any], preset: dict[str, Any]) -> Job:
    typed = {name: value for name, value in request.parameters.items() if name in defaults}
    converted = parameters.converted(typed, defaults, recipe)
    given = preset | {name: parameters.anchored(name, value) for name, value in converted.items()}
    values = defaults | given
    device, seed = request.device or values.get("device") or "auto", values.get("seed") or 0
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(device)):
        raise unknown("device", str(device), ["auto", "cpu", "cuda", "cuda:0"])
    if not isinstance(seed, int) or not 0 <= seed <= MAX_SEED:
        raise UsageError(f"The seed of {recipe} is {seed!r}. Give a whole number from 0 to {MAX_SEED}.")
    job = Job(
        suite=request.suite.root,
        recipe=recipe,
        folder=Path(),
        kinds=list(request.kinds),
        deadline=request.timeout or values.get("deadline") or DEADLINE,
        gpus=max(int(values.get("gpus") or 1), 1),
        overridden=any(
            parameters.overrides(name) for name in converted if converted[name] != (defaults | preset)[name]
        ),
        profile=profile,
        seed=seed,
        device=device,
    )
    job.parameters = given | {name: getattr(job, name) for name in parameters.FROM_JOB if name in defaults}
    return job
