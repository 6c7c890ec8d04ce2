"""LSTMs over words: a bidirectional one for labels and tags, and the keyboard's for the next word."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom.data.word_vectors import read_word_vectors
from fedloom.job.schema import Count, Fraction
from fedloom.job.settings import JobError
from fedloom.models.architecture import Architecture, Need

_SPREAD = 0.1  # of the embeddings at the start


class Lstm(Architecture):
    vocabulary: Count | None = None
    embedding: Count | None = None
    hidden: Count | None = None
    dropout: Fraction | None = None
    pooling: Literal["max", "attention", "last"] | None = None
    vectors: str | None = None

    def suited(self, task: str) -> Lstm:
        if task not in ("text-classification", "sequence-tagging", "language-modeling"):
            raise JobError(f'model.name = "lstm" cannot do {task}. Use an hf: model, or leave the model out.')
        if self.pooling and task != "text-classification":
            raise JobError("model.pooling is for text-classification. Remove it.")
        width = read_word_vectors(self.vectors, ())[0] if self.vectors else None
        if width and self.embedding not in (None, width):
            raise JobError(f"model.embedding = {self.embedding}, but model.vectors has {width} values. Remove it.")
        if task == "language-modeling":
            return self.filled(vocabulary=10_000, embedding=width or 96, hidden=670, dropout=0.1)
        pooling = "max" if task == "text-classification" else None
        return self.filled(vocabulary=30_000, embedding=width or 128, hidden=128, dropout=0.3, pooling=pooling)

    def build_for(self, name: str, need: Need) -> nn.Module:
        assert self.embedding and self.hidden and self.dropout is not None and need.vocabulary is not None
        table = nn.Embedding(need.shape[0], self.embedding)
        nn.init.normal_(table.weight, std=_SPREAD)
        if self.vectors:
            found = read_word_vectors(self.vectors, need.vocabulary)[1]
            if not found:
                raise JobError(f"model.vectors: {self.vectors} holds no word of the vocabulary. Check its language.")
            first = need.shape[0] - len(need.vocabulary)
            rows = [first + place for place, word in enumerate(need.vocabulary) if word in found]
            values = torch.tensor([found[need.vocabulary[row - first]] for row in rows])
            table.weight.data[rows] = values * (3 * _SPREAD / values.square().mean().sqrt().clamp(min=1e-12))
        if need.task == "language-modeling":
            return Keyboard(table, self.hidden, self.dropout)
        return BiLstm(table, self.hidden, need.outputs, self.dropout, self.pooling)


class BiLstm(nn.Module):
    """Takes rows x words x ids, with 0 for none. Without `pooling`, each word gets its own outputs."""

    def __init__(self, table: nn.Embedding, hidden: int, outputs: int, dropout: float, pooling: str | None) -> None:
        super().__init__()
        self.arguments = hidden, outputs, dropout, pooling
        self.table, self.pooling, self.dropout = table, pooling, nn.Dropout(dropout)
        # Two plain LSTMs, since packed sequences miss the CPU's quick kernel.
        self.onward = nn.LSTM(table.embedding_dim, hidden, batch_first=True)
        self.backward = nn.LSTM(table.embedding_dim, hidden, batch_first=True)
        self.head = nn.Linear((4 if pooling == "attention" else 2) * hidden, outputs)

    def word_table(self) -> nn.Module:
        return self.table

    def forward(self, ids: Tensor) -> Tensor:
        is_real = ids[..., 0] != 0
        rows, last = torch.arange(len(ids), device=ids.device), is_real.sum(1) - 1
        mirror = rows[:, None], (last[:, None] - torch.arange(ids.shape[1], device=ids.device)) % ids.shape[1]
        words = self.dropout((self.table(ids) * (ids != 0)[..., None]).sum(2))
        onward, backward = self.onward(words)[0], self.backward(words[mirror])[0][mirror]
        states = torch.cat([onward, backward], 2)
        if self.pooling == "max":
            states = states.masked_fill(~is_real[..., None], -1).amax(1)
        elif self.pooling:
            final = torch.cat([onward[rows, last], backward[:, 0]], 1)
            weights = (states * final[:, None]).sum(2).masked_fill(~is_real, -torch.inf).softmax(1)
            states = final if self.pooling == "last" else torch.cat([(weights[..., None] * states).sum(1), final], 1)
        return self.head(self.dropout(states))


class Keyboard(nn.Module):
    """CIFG (Hard et al. 2018): the forget gate is 1 minus the input gate, and the embeddings also give the logits."""

    def __init__(self, table: nn.Embedding, hidden: int, dropout: float) -> None:
        super().__init__()
        width = table.embedding_dim
        self.arguments = hidden, dropout
        self.table, self.dropout = table, nn.Dropout(dropout)
        self.from_word, self.from_state = nn.Linear(width, 3 * hidden), nn.Linear(width, 3 * hidden, bias=False)
        self.projection = nn.Linear(hidden, width, bias=False)
        self.bias = nn.Parameter(torch.zeros(table.num_embeddings))

    def forward(self, ids: Tensor) -> Tensor:
        words = self.dropout(self.table(ids)) * self.table.embedding_dim**0.5
        state, cell, states = torch.zeros_like(words[:, 0]), words.new_zeros(len(ids), self.projection.in_features), []
        for gates in self.from_word(words).unbind(1):
            admit, show, candidate = torch.addmm(gates, state, self.from_state.weight.T).chunk(3, 1)
            cell = torch.lerp(cell, candidate.tanh(), admit.sigmoid())
            states.append(state := self.projection(show.sigmoid() * cell.tanh()))
        return functional.linear(self.dropout(torch.stack(states, 1)), self.table.weight, self.bias)
