"""Text for the language model: Penn Treebank's files, or an embedded Markov source."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nightbook.errors import DataError
from nightbook.recipes import downloads
from nightbook.recipes.datasets.check import usable
from nightbook.recipes.datasets.words import UNKNOWN


@dataclass(frozen=True)
class Corpus:
    train: Tensor
    valid: Tensor
    test: Tensor
    vocabulary: int
    floor: float = 1.0  # no honest model has a lower perplexity

    @property
    def fingerprint(self) -> str:
        tokens = torch.cat([self.train, self.valid, self.test])
        return hashlib.sha256(tokens.numpy().astype("<i8").tobytes()).hexdigest()[:12]


def load(data: str, vocabulary: int, tokens: int) -> Corpus:
    """`data` is a folder, `download`, or empty for `tokens` of embedded text with this `vocabulary`."""
    if not data:
        return markov(vocabulary, tokens)
    splits = usable(downloads.ptb() if data == downloads.DOWNLOAD else Path(data), ("text",)).words
    index = {word: number for number, word in enumerate(sorted(set(splits["train"])))}
    if any(word not in index for split in splits.values() for word in split):
        index.setdefault(UNKNOWN, len(index))
    other = index.get(UNKNOWN, 0)
    train, valid, test = (torch.tensor([index.get(word, other) for word in split]) for split in splits.values())
    return Corpus(train, valid, test, len(index))


def markov(vocabulary: int, tokens: int) -> Corpus:
    """Each word has four possible successors, with fixed odds, so the source's entropy is known.

    It uses at most 100 words of the vocabulary: with more, a short run would learn nothing.
    """
    odds, used = np.array([0.5, 0.25, 0.15, 0.1]), min(vocabulary, 100)
    state = np.random.RandomState(0)
    order = state.permutation(used)
    leaps = state.choice(used, len(odds), replace=False)
    successors = ((order[:, None] + leaps) % used).tolist()
    held_out = max(tokens // 8, 1000)
    words = [0]
    for choice in state.choice(len(odds), tokens + 2 * held_out - 1, p=odds).tolist():
        words.append(successors[words[-1]][choice])
    train, valid, test = torch.tensor(words).split([tokens, held_out, held_out])
    return Corpus(train, valid, test, vocabulary, floor=math.exp(-float(odds @ np.log(odds))))


def batches(tokens: Tensor, batch_size: int, unroll: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Words and their successors, time by batch. Each column reads on where it stopped."""
    columns = tokens[: len(tokens) // batch_size * batch_size].view(batch_size, -1).t().contiguous()
    if len(columns) <= unroll:
        raise DataError(f"A split has {len(tokens)} words, too few for one batch. Lower batch_size, or add text.")
    for start in range(0, len(columns) - unroll, unroll):
        yield columns[start : start + unroll], columns[start + 1 : start + unroll + 1]
