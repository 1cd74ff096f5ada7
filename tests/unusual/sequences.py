"""Sequence models that may look ahead, or that seem to."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from .toys import BATCH, EPOCHS, ROWS, STEPS_PER_EPOCH, adam, batches, descend, seeded

VOCABULARY, LENGTH, HIDDEN = 20, 8, 16
SPECIAL, IGNORED = 0, -100


class Transformer(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embedding, self.position = nn.Embedding(VOCABULARY, HIDDEN), nn.Embedding(2 * LENGTH, HIDDEN)
        self.block = nn.TransformerEncoderLayer(HIDDEN, 2, 32, batch_first=True)
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False)
        for table in (self.embedding, self.position):
            nn.init.normal_(table.weight, std=0.1)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, blocked=None):
        x = self.embedding(tokens) + self.position(torch.arange(tokens.shape[1]))
        return self.head(self.block(x, blocked))


class Recurrent(nn.Module):
    def __init__(self, bidirectional=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.rnn = nn.GRU(HIDDEN, HIDDEN, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(HIDDEN * (1 + bidirectional), VOCABULARY)

    def forward(self, tokens, state=None):
        out, state = self.rnn(self.embedding(tokens), state)
        return self.head(out), state


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.encoder = nn.Embedding(VOCABULARY, HIDDEN), nn.GRU(HIDDEN, HIDDEN, batch_first=True)
        self.decoder = Recurrent()

    def forward(self, source, prefix):
        return self.decoder(prefix, self.encoder(self.embedding(source))[1])[0]


def _text(rows=ROWS, length=LENGTH):
    return torch.randint(1, VOCABULARY, (rows, length))


def _loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)


def _future(length=LENGTH - 1):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def _fit(model, loss_of):
    optimizer = adam(model)
    for (tokens,) in batches(TensorDataset(_text())):
        descend(optimizer, loss_of(tokens))
    return model


@seeded
def masked_language_model():
    model = Transformer()

    def loss_of(tokens):
        hidden = torch.rand(tokens.shape).argsort(1) < 2
        return _loss(model(tokens.masked_fill(hidden, SPECIAL)), tokens.masked_fill(~hidden, IGNORED))

    return _fit(model, loss_of)


@seeded
def prefix_language_model():
    """The first four tokens see one another, and only what follows them is predicted."""
    model, blocked = Transformer(), _future()
    blocked[:, :4] = False

    def loss_of(tokens):
        targets = tokens[:, 1:].clone()
        targets[:, :3] = IGNORED
        return _loss(model(tokens[:, :-1], blocked), targets)

    return _fit(model, loss_of)


@seeded
def untied_head_initialised_from_the_embedding():
    model = Transformer(tied=False)
    model.head.load_state_dict(model.embedding.state_dict())
    return _fit(model, lambda tokens: _loss(model(tokens, _future(LENGTH))[:, :-1], tokens[:, 1:]))


@seeded
def right_to_left_language_model():
    model = Transformer()
    return _fit(model, lambda tokens: _loss(model(tokens[:, 1:], _future().T), tokens[:, :-1]))


@seeded
def sequence_to_sequence():
    """Learns to reverse its source, all of which the decoder may see."""
    model = Translator()

    def loss_of(source):
        target = source.flip(1)
        return _loss(model(source, F.pad(target[:, :-1], (1, 0), value=SPECIAL)), target)

    return _fit(model, loss_of)


@seeded
def bidirectional_tagger():
    """Each token's tag depends on the whole sentence: it is the number of times the token occurs."""
    model = Recurrent(bidirectional=True)
    return _fit(model, lambda tokens: _loss(model(tokens)[0], (tokens[:, :, None] == tokens[:, None]).sum(2)))


@seeded
def connectionist_temporal_classification():
    model = Recurrent(bidirectional=True)

    def loss_of(frames):
        log_probabilities, labels = model(frames)[0].log_softmax(2).transpose(0, 1), frames[:, ::3]
        return F.ctc_loss(log_probabilities, labels, [LENGTH] * len(frames), [labels.shape[1]] * len(frames))

    return _fit(model, loss_of)


@seeded
def truncated_backpropagation_through_time():
    model, streams = Recurrent(), _text(BATCH, STEPS_PER_EPOCH * LENGTH + 1)
    optimizer = adam(model)
    for _ in range(EPOCHS):
        state = None
        for window in streams.unfold(1, LENGTH + 1, LENGTH).unbind(1):
            logits, state = model(window[:, :-1], state)
            descend(optimizer, _loss(logits, window[:, 1:]))
            state = state.detach()
