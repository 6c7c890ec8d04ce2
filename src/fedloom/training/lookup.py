"""Trains only those rows of an embedding table that a client's texts use."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional


def word_table_name(module: nn.Module) -> str | None:
    """The weight of the module's table of words, if it trains and serves for nothing but looking words up."""
    table = module.word_table() if hasattr(module, "word_table") else None  # type: ignore[operator]
    if type(table) is not nn.Embedding or not table.weight.requires_grad:
        return None
    names = [name for name, tensor in module.named_parameters(remove_duplicate=False) if tensor is table.weight]
    return names[0] if len(names) == 1 else None


@contextmanager
def narrowed(table: nn.Module, ids: Tensor) -> Iterator[Tensor]:
    """The table answers from a copy of these rows, which is given to train and is written back at the end.

    Without weight decay the result is the same, since no optimiser moves a row that has never had a gradient.
    """
    whole: Tensor = table.weight.detach()  # type: ignore[operator]
    rows, places = whole[ids].requires_grad_(), torch.zeros(len(whole), dtype=torch.int64, device=whole.device)
    places[ids] = torch.arange(len(ids), device=whole.device)
    table.forward = lambda input: functional.embedding(places[input], rows)
    try:
        yield rows
        whole[ids] = rows.detach()
    finally:
        del table.forward
