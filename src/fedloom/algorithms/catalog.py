"""Built-in algorithms by name."""

from fedloom.algorithms.base import Algorithm
from fedloom.algorithms.centralized import Centralized
from fedloom.algorithms.fedavg import FedAvg
from fedloom.algorithms.fedavgm import FedAvgM
from fedloom.algorithms.fednova import FedNova
from fedloom.algorithms.fedopt import FedOpt
from fedloom.algorithms.fedprox import FedProx
from fedloom.algorithms.local import Local
from fedloom.algorithms.scaffold import Scaffold

ALGORITHMS: dict[str, type[Algorithm]] = {
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedprox": FedProx,
    "fednova": FedNova,
    "scaffold": Scaffold,
    "fedopt": FedOpt,
    "centralized": Centralized,
    "local": Local,
}
