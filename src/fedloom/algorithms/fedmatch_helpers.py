"""How FedMatch's server judges the clients' models, and chooses each client's helpers among them."""

import numpy as np
import torch
from torch import Tensor

from fedloom import seeds
from fedloom.data.splits import shuffled_ranks
from fedloom.data.table import Array
from fedloom.messages import Record
from fedloom.sparse import Sparse
from fedloom.tasks.examples import Examples
from fedloom.tasks.task import Task


class Peer(Record):
    """A client's latest upload."""

    psi: Sparse
    mark: Tensor  # its model's accuracy, or its output on noise
    round: int


def most_reliable(peers: dict[int, Peer], count: int) -> list[int]:
    return sorted(peers, key=lambda client: (-float(peers[client].mark), client))[:count]


def nearest(peers: dict[int, Peer], client: int, count: int) -> list[int]:
    """None for a client that has never uploaded."""
    others = peers.keys() - {client} if client in peers else ()
    return sorted(others, key=lambda other: (float(peers[other].mark.dist(peers[client].mark)), other))[:count]


def latest(peers: dict[int, Peer], count: int) -> list[int]:
    return sorted(peers, key=lambda client: (-peers[client].round, client))[:count]


def validation_rows(targets: Array, share: float) -> Array:
    """Marks that share of each class, alike in every round. Short of all, each class keeps a row to train on."""
    sizes = np.bincount(targets)
    wanted = sizes if share == 1 else np.minimum(np.ceil(share * sizes), sizes - 1)
    return shuffled_ranks(targets, seeds.stream(0, "reliability")) < wanted[targets]


def noise_row(task: Task) -> Examples:
    """One fixed input of noise. A text is made of unknown words."""
    blank, rng = task.blank(1), seeds.stream(0, "noise")
    if not isinstance(inputs := blank.inputs, np.ndarray) or inputs.dtype.kind == "i":
        return blank
    if inputs.dtype != np.uint8:
        return blank.replace(inputs=np.asarray(rng.normal(size=inputs.shape), inputs.dtype))
    pixels = torch.nn.init.trunc_normal_(torch.empty(inputs.shape), 125, 125, 0, 255, torch.Generator().manual_seed(0))
    return blank.replace(inputs=pixels.byte().numpy())
