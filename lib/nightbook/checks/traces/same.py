"""Do two ways of running one training give the same gradients and updates? And can they be compared at all?"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from nightbook.checks.traces import hints
from nightbook.checks.traces.pairing import Pair, partners_of, ratio
from nightbook.store.probe_reports import Circumstances, SideReport
from nightbook.store.trace import Phase, Trace

Side = Sequence[SideReport]  # one for each rank

_SIDES = "the first", "the second"
_PHASES: dict[Phase, str] = {
    "initialisation": "{}",
    "gradient": "the gradient of {}",
    "update": "the update of {}",
    "logged": "the {}",
}


def difference(gap: Pair) -> str:
    return hints.difference(gap, _PHASES[gap.phase].format(gap.name), *_SIDES)


def joined(turns: Sequence[SideReport]) -> SideReport:
    """The processes that trained one after another, as one."""
    sections, steps = [], list[Circumstances]()
    for turn in turns:
        sections += [one.model_copy(update={"step": one.step + len(steps)}) for one in turn.trace.sections]
        steps += [turn.steps[0].model_copy(update={"resumed": bool(steps)}), *turn.steps[1:]]
    return SideReport(trace=turns[0].trace.model_copy(update={"sections": sections}), steps=steps)


def first_gap(first: Sequence[Trace], second: Sequence[Trace]) -> Pair | None:
    """Rank by rank, or all against rank 0, over the steps that both made. `first` has the tolerances."""
    both = zip(first, second, strict=True) if len(first) == len(second) else _against_rank_0(first, second)
    gaps = (next(_gaps(one, other), None) for one, other in both)
    return min(filter(None, gaps), key=lambda gap: (gap.step, list(_PHASES).index(gap.phase)), default=None)


def _against_rank_0(first: Sequence[Trace], second: Sequence[Trace]) -> list[tuple[Trace, Trace]]:
    return [*((first[0], other) for other in second), *((one, second[0]) for one in first[1:])]


def _gaps(one: Trace, other: Trace) -> Iterator[Pair]:
    names: dict[str, str] = {}
    for step in range(max(min(one.steps, other.steps), 1)):
        weights, others = (trace.section(step, "initialisation").entries for trace in (one, other))
        if any(names.get(name) not in others for name in weights):  # a wrapper may have changed the names
            names |= partners_of(weights, others, all_or_none=False)
        for phase in _PHASES:
            ours, theirs = (dict(trace.section(step, phase).entries) for trace in (one, other))
            if phase == "gradient" and not (ours and theirs):  # weights that are changed by hand
                continue
            pairs = [(name, entry, theirs.pop(names.get(name, name), None)) for name, entry in ours.items()]
            for name, was, now in [*pairs, *((name, None, entry) for name, entry in theirs.items())]:
                # A tensor that only one side holds matters once it moves.
                if ratio(was, now) > 1 if was and now else phase != "initialisation" and (was or now or (0,))[0]:
                    yield Pair(step, phase, name, was, now, (one, other), names.get(name))


def other_masks(first: Side, second: Side, gap: Pair) -> bool:
    """Whether dropout is drawn in other pieces, so that the sides cannot have the same masks."""
    drawn = [[[step.dropout for step in rank.steps[: gap.step + 1]] for rank in side] for side in (first, second)]
    # Dropout that only one side draws is a real difference.
    return drawn[0] != drawn[1] and all(any(masks for rank in side for masks in rank) for side in drawn)


def obstacle(first: Side, second: Side, gap: Pair) -> str:
    """Why `gap` says nothing of a bug; or nothing."""
    if gap.phase == "logged":
        shapes = [trace.section(0, "logged").facts.get(gap.name) for trace in gap.traces]
        both = " against ".join(shape or "missing" for shape in shapes)
        return f"The {gap.name} is {both}. Return the same parts from both." if shapes[0] != shapes[1] else ""
    if gap.phase == "initialisation" and not gap.step:
        return f"They begin from other weights: {difference(gap)}. Seed both alike, or load the same weights."
    if gap.phase != "gradient" and gap.traces[0].section(gap.step, "gradient").entries:
        return ""
    steps = _at_step(first, second, gap)
    if not _same_samples(*steps):
        said = (
            f"They train on other samples at step {gap.step}. Give both the same samples for each step, in any order."
        )
        return "" if _resumed(first, second, gap) else said
    batches = [[step.batch_norms for step in side] for side in steps]
    if batches[0] != batches[1] and all(map(any, batches)):
        return "Batch norm takes its statistics from other batches on the two sides. Put it in eval mode on both."
    noise = [[step.noise for step in side] for side in steps]
    if noise[0] != noise[1] and all(map(any, noise)):
        return "The model draws its random numbers in other pieces. Draw them outside it, alike on both sides."
    return ""


def describe(first: Side, second: Side, gap: Pair) -> str:
    if gap.phase == "logged":
        return f"{difference(gap)}."
    was, now = hints.optimizer_settings(gap)
    settings = [
        f"{name} is {old} in the first, and {now[name]} in the second."
        for name, old in was.items()
        if now.get(name, old) != old
    ]
    resumed = _resumed(first, second, gap)
    steps = _at_step(first, second, gap)
    if why := hints.why_one_sided(gap, *_SIDES):
        hint = why
    elif gap.phase == "initialisation":
        hint = "That is before the step, so look at how weights are saved, loaded or changed between steps."
    elif gap.phase == "update":
        state = "what the checkpoint restores of the optimizer" if resumed else "the optimizer's state"
        hint = " ".join(["The gradients match.", *(settings[:3] or [f"So do the settings, so look at {state}."])])
    elif not _same_samples(*steps):
        hint = "It has resumed, and trains on other samples. Restore the data's position and its generator."
    elif resumed and any(step.dropout or step.noise for step in steps[0]):
        hint = "The weights and the samples match. It has resumed, so look at the state of the random generators."
    else:
        hint = "The weights and the samples match, so look at how losses are weighted, and gradients summed."
    return f"at step {gap.step}, {difference(gap)}. {hint}"


def _at_step(first: Side, second: Side, gap: Pair) -> list[list[Circumstances]]:
    """For each side, those of each rank."""
    return [[rank.steps[gap.step] for rank in side if gap.step < len(rank.steps)] for side in (first, second)]


def _resumed(first: Side, second: Side, gap: Pair) -> bool:
    return any(step.resumed for side in (first, second) for step in side[0].steps[1 : gap.step + 1])


def _same_samples(first: Sequence[Circumstances], second: Sequence[Circumstances]) -> bool:
    """Padding may differ, which is one token. Ranks that split a model, and not the batch, each have all samples."""

    def totals(ranks: Sequence[Circumstances]) -> Iterator[tuple[Counter[int], list[float]]]:
        for some in (
            (ranks, ranks[:1])
            if all((one.tokens, one.sums) == (ranks[0].tokens, ranks[0].sums) for one in ranks)
            else (ranks,)
        ):
            yield (
                sum((Counter(rank.tokens) for rank in some), Counter()),
                [sum(rank.sums[at] for rank in some) for at in (0, 1)],
            )

    return any(
        len((tokens - others) + (others - tokens)) <= 1 and all(map(_close, sums, other_sums))
        for tokens, sums in totals(first)
        for others, other_sums in totals(second)
    )


def _close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-9)
