"""A training step of the language model as one CUDA graph, beside the same step in plain eager. It needs a GPU."""

import argparse
import statistics
from functools import partial

import torch

from nightbook.api import timing
from nightbook.probes import devices, tf32
from nightbook.recipes import graphs, lstm

VOCABULARY, BATCH, TOKENS = 10_000, 20, 929_589  # Penn Treebank's
STEPS = 50


def steps(model_type: str, cell: str, graph: bool, device: str) -> graphs.Step:
    size = lstm.size_of(model_type)
    model = lstm.LanguageModel(VOCABULARY, size, cell).to(device)
    optimizer = graphs.sgd(model, 1.0, graph)
    words = torch.randint(VOCABULARY, (size.unroll, BATCH), device=device)

    def step(state: lstm.State) -> lstm.State:
        logits, carried = model(words, state)
        optimizer.zero_grad()
        lstm.sequence_loss(logits, words).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), size.clip)
        optimizer.step()
        return carried

    def many(one: graphs.Step) -> None:
        state = model.zero_state(BATCH)
        for _ in range(STEPS):
            state = one(state)

    return partial(many, graphs.Graphed(step) if graph else step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    tf32.allow_tf32(False)
    print("| model | eager, ms a step | graphed | ratio (goal: 0.25 for small) | an epoch's steps, s (goal: 3.5) |")
    print("|---|---|---|---|---|")
    for model_type, cell in (("small", "cudnn"), ("small", "static"), ("large", "cudnn")):
        sides = {"eager": steps(model_type, cell, False, device), "graphed": steps(model_type, cell, True, device)}
        times = timing.interleaved(sides, devices.cuda_seconds, repeats=9, warmup=1, budget=None)
        eager, graphed = (statistics.median(times[side]) / STEPS for side in sides)
        epoch = graphed * TOKENS / BATCH / lstm.size_of(model_type).unroll / 1e3
        print(
            f"| {model_type}, {cell} | {eager:.3g} | {graphed:.3g} | {graphed / eager:.2f} | {epoch:.3g} |", flush=True
        )


if __name__ == "__main__":
    main()
