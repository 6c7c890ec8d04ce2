"""Built-in algorithms by name."""

from fedloom.algorithms.base import Algorithm
from fedloom.algorithms.centralized import Centralized
from fedloom.algorithms.fedavg import FedAvg
from fedloom.algorithms.fedavgm import FedAvgM
from fedloom.algorithms.fedbe import FedBE
from fedloom.algorithms.feddf import FedDF
from fedloom.algorithms.feddyn import FedDyn
from fedloom.algorithms.fedic import FedIC
from fedloom.algorithms.fedmatch import FedMatch
from fedloom.algorithms.fednova import FedNova
from fedloom.algorithms.fedopt import FedOpt
from fedloom.algorithms.fedprox import FedProx
from fedloom.algorithms.finetune import FineTuned
from fedloom.algorithms.fixmatch import FixMatch, LocalFixMatch, LocalUda, Uda
from fedloom.algorithms.local import Local
from fedloom.algorithms.long_tail import LongTail
from fedloom.algorithms.moon import Moon
from fedloom.algorithms.scaffold import Scaffold
from fedloom.algorithms.semi_supervised import SemiSupervised
from fedloom.algorithms.server_only import ServerOnly

ALGORITHMS: dict[str, type[Algorithm]] = {
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedprox": FedProx,
    "fednova": FedNova,
    "scaffold": Scaffold,
    "fedopt": FedOpt,
    "feddyn": FedDyn,
    "moon": Moon,
    "long-tail": LongTail,
    "fedic": FedIC,
    "feddf": FedDF,
    "fedbe": FedBE,
    "fedavg-finetune": FineTuned,
    "semi-supervised": SemiSupervised,
    "fedmatch": FedMatch,
    "fixmatch": FixMatch,
    "uda": Uda,
    "centralized": Centralized,
    "local": Local,
    "local-fixmatch": LocalFixMatch,
    "local-uda": LocalUda,
    "server-only": ServerOnly,
}
