"""Whether two replay traces differ in a result, and where that difference began."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from nightbook.checks.traces.pairing import Pair, pairs
from nightbook.store.trace import Trace


def first_difference(stored: Trace, found: Trace) -> Pair | None:
    """None if every result matches, and for traces of two methods, which cannot be compared."""
    return origin(pairs(stored, found)) if stored.method == found.method else None


def origin(compared: Sequence[Pair]) -> Pair | None:
    """The first result that differs, or what led to it in the same step."""
    differing = [pair for pair in compared if pair.differs]
    result = next((pair for pair in differing if pair.decides), None)
    if result is None:
        return None
    harmless = {(pair.phase, pair.name) for pair in differing if pair.step < result.step}
    step = [pair for pair in differing if pair.step == result.step and (pair.phase, pair.name) not in harmless]
    if result.traces[0].method == 1 or step[0].phase == "initialisation":
        return step[0]
    training, evaluation = _in_training(step), _in_evaluation(step)
    if other := _other_weights(compared, training or evaluation):
        return other
    if not (training and evaluation):
        return (evaluation if result.call else training) or _before_buffer(differing, result) or result
    # What is wrong in both shows best in training. But an evaluation may feed it, as a teacher or a rollout does.
    trained = evaluation.name in result.traces[0].section(result.step, "forward").entries or evaluation.call
    return training if evaluation.phase == "input" or (trained and training.phase != "input") else evaluation


def _other_weights(compared: Sequence[Pair], output: Pair | None) -> Pair | None:
    """Of the layer that first differs. They may have been taken for renamed ones, as when a tie is undone."""
    for pair in compared:
        if (
            output
            and pair.phase == "initialisation"
            and pair.renamed_to
            and pair.name.rpartition(".")[0] == output.name
        ):
            namesake = replace(
                pair, found=pair.traces[1].section(pair.step, pair.phase).entries.get(pair.name), renamed_to=None
            )
            if namesake.differs and pair.step == output.step:
                return namesake
    return None


def _before_buffer(differing: Sequence[Pair], result: Pair) -> Pair | None:
    """The buffers of a model that never runs, such as an average, change with its weights."""
    if result.phase != "buffer" or result.name in result.traces[0].section(result.step, "forward").entries:
        return None
    return next((pair for pair in differing if (pair.step, pair.phase) == (result.step, "state")), None)


def _in_training(step: Sequence[Pair]) -> Pair | None:
    own = [pair for pair in step if not pair.call and pair.phase in ("input", "forward", "loss")]
    if not any(pair.decides for pair in own):
        return None
    stored = own[0].traces[0]
    after = stored.section(own[0].step, "input").after
    places = {name: place for place, name in enumerate(stored.section(own[0].step, "forward").entries)}

    def time(pair: Pair) -> float:
        if pair.phase == "loss":
            return len(places) + pair.decides
        return after.get(pair.name, 0) - 0.5 if pair.phase == "input" else places.get(pair.name, 0)

    return min(own, key=time)


def _in_evaluation(step: Sequence[Pair]) -> Pair | None:
    result = next((pair for pair in step if pair.call), None)
    if result is None or result.phase == "input" or result.call > 1:
        return result
    return next((pair for pair in step if pair.phase == "evaluation" and not pair.call), result)


def matched(stored: Sequence[Trace], found: Sequence[Trace]) -> list[tuple[Trace | None, Trace | None]]:
    """Each stored trace with the run's own, then the run's new ones. Values decide first, then names, then the first
    weights, then order.
    """
    rules: list[Callable[[Trace, Trace], bool]] = [
        lambda one, other: one.name == other.name and not first_difference(one, other),
        lambda one, other: one.name != other.name and not first_difference(one, other),
        lambda one, other: one.name == other.name,
        lambda one, other: not (moved := first_difference(one, other)) or moved.phase != "initialisation",
        lambda one, other: True,
    ]
    partners: dict[int, Trace] = {}
    free = list(found)
    for rule in rules[-1:] if len(stored) == len(found) == 1 else rules:
        for index, trace in enumerate(stored):
            places = (place for place, other in enumerate(free) if index not in partners and rule(trace, other))
            if (place := next(places, None)) is not None:
                partners[index] = free.pop(place)
    return [*((trace, partners.get(index)) for index, trace in enumerate(stored)), *((None, new) for new in free)]


def changed(stored: Sequence[Trace], found: Sequence[Trace]) -> tuple[Trace, Trace] | None:
    """The first trace that both sides have, and that differs."""
    both = ((one, other) for one, other in matched(stored, found) if one and other)
    return next(((one, other) for one, other in both if first_difference(one, other)), None)


def first_change(stored: Sequence[Trace], found: Sequence[Trace]) -> Pair | None:
    """The first difference in any trace that both sides have."""
    return first_difference(*both) if (both := changed(stored, found)) else None
