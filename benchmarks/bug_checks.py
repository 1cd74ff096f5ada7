"""For the 18 programs of the first set of silent bugs, the check that their authors could have written.

Each is given a run, the program's module, and whether to use its faulty version.
"""

from functools import partial
from typing import Any

import numpy as np
import torch

from nightbook import Run


def accumulation_mean_of_means(run: Run, program: Any, bug: bool) -> None:
    def step(pieces: int) -> None:
        model, optimizer = program.build(bug)
        program.accumulate(model, program.text(np.random.default_rng(0), 8), np.arange(2, 17, 2), pieces, bug)
        optimizer.step()

    run.same("accumulation", partial(step, 1), partial(step, 4))


def compile_recomputes_dropout(run: Run, program: Any, bug: bool) -> None:
    model, tokens = program.build(bug)[0], program.text(np.random.default_rng(0), 4)
    loss = partial(torch.nn.functional.cross_entropy, target=tokens[:, 1:])
    run.parity("compiled", model, tokens[:, :-1], fast=program.compiled(model, bug), loss=lambda out: loss(out.mT))


def kv_cache_position(run: Run, program: Any, bug: bool) -> None:
    model, tokens = program.build(bug)[0], program.text(np.random.default_rng(0), 4, 16)
    run.same("cache", lambda: model(tokens), lambda: program.Decoding.of(model)(tokens))


def padding_attended(run: Run, program: Any, bug: bool) -> None:
    model, tokens = program.build(bug)[0], program.text(np.random.default_rng(0), 4, 16)
    run.independent("padding", model, tokens, torch.full([4], 5), changed=np.s_[:, :5], kept=np.s_[:, 5:])


def release_trainer_accumulation(run: Run, program: Any, bug: bool) -> None:
    run.same("accumulation", partial(program.fit, 0, 2, 1), partial(program.fit, 0, 2, 4))


def resume_loses_schedule(run: Run, program: Any, bug: bool) -> None:
    run.same("resume", partial(program.train, bug, mini=True, interrupt=False), partial(program.train, bug, mini=True))


def rope_in_bf16(run: Run, program: Any, bug: bool) -> None:
    program.parity(run, bug)
