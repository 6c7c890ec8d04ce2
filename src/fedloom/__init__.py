"""Train one model across owners who cannot pool their data."""

import importlib
from typing import TYPE_CHECKING, Any

from fedloom.errors import DivergedError, FedloomError
from fedloom.version import __version__

if TYPE_CHECKING:
    from fedloom.algorithms.base import Algorithm, Server, State
    from fedloom.algorithms.client import Client
    from fedloom.algorithms.fedavg import FedAvg
    from fedloom.api import Result, load, run
    from fedloom.messages import Record, Weighted
    from fedloom.tasks.own_task import OwnTask
    from fedloom.weights import Update, Weights
    from fedloom.workflows.compare import compare

__all__ = [
    "Algorithm",
    "Client",
    "DivergedError",
    "FedAvg",
    "FedloomError",
    "OwnTask",
    "Record",
    "Result",
    "Server",
    "State",
    "Update",
    "Weighted",
    "Weights",
    "__version__",
    "compare",
    "load",
    "run",
]
_HOMES = (
    "messages",
    "weights",
    "tasks.own_task",
    "algorithms.base",
    "algorithms.client",
    "algorithms.fedavg",
    "api",
    "workflows.compare",
)


def __getattr__(name: str) -> Any:
    """Imports on first use, since torch takes a second and `fedloom --help` does without."""
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"fedloom.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'fedloom' has no attribute {name!r}")
