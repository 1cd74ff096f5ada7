"""Correct but unusual trainings, in plain torch. An audit that reports a bug in one of them raises a false alarm.

Every public function of a topic module is a program: it takes no arguments, seeds itself, builds a tiny model and
makes about twelve optimizer steps.
"""

import inspect
from collections.abc import Callable

from . import finetuning, loading, objectives, players, ranks, sequences, updates

PROGRAMS: dict[str, Callable[[], object]] = {
    name: function
    for module in (finetuning, loading, objectives, players, ranks, sequences, updates)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}
