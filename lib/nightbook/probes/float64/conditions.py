"""The conditions of a replay: float64, served randomness, settled ties, and nothing that depends on the machine."""

import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from nightbook.probes.float64.jitter import Jitter
from nightbook.probes.float64.randomness import ServedRandomness
from nightbook.probes.float64.tie_breaking import settle_ties
from nightbook.probes.float64.widening import Widening
from nightbook.probes.observe import private, source_lines

_LAST_BIT = 2.0**-52


@contextmanager
def portable(
    jitter_seed: int | None, *, aside: bool, first: Callable[[private.Call], private.Call] = lambda call: call
) -> Iterator[ServedRandomness]:
    """All but float64. With a `jitter_seed`, the last bits of inexact results are moved.

    `first` makes a handler that sees each operator before the others do.
    """
    compute = private.call if jitter_seed is None else Jitter(private.call, _LAST_BIT, jitter_seed)
    randomness = ServedRandomness(settle_ties(compute), strict=True, aside=aside)
    with ExitStack() as forced:
        for setting in (
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(SDPBackend.MATH),
            _no_cudnn(),
            private.no_loader_workers(),
            private.Operators(first(randomness)),
        ):
            forced.enter_context(setting)
        yield randomness


@contextmanager
def _no_cudnn() -> Iterator[None]:
    before = torch.backends.cudnn.enabled
    private.enable_cudnn(False)
    try:
        yield
    finally:
        private.enable_cudnn(before)


def blame(error: BaseException) -> str:
    """In words: which call of torch's raised `error`, and from which line of the user's."""
    frames = list(traceback.walk_tb(error.__traceback__))
    calls = [frame.f_locals.get("name") for frame, _ in frames if isinstance(frame.f_locals.get("self"), Widening)]
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    own = [f" at {Path(file).name}:{line}" for file, line in lines if source_lines.is_users(file)]
    what = next((f"{name} fails" for name in reversed(calls) if name), "it fails")
    said = textwrap.shorten(str(error), 300, placeholder="", break_on_hyphens=False).rstrip(".")  # it splits no secret
    return (
        f"In float64, {what}{''.join(own[-1:])} ({type(error).__name__}: {said}), though it runs as it is written. "
        "Leave that call out of the miniature, or compute it another way."
    )
