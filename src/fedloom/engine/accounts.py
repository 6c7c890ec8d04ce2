"""What a round has cost, and who took part."""

from dataclasses import dataclass, field

from fedloom.aggregation.total import add_up
from fedloom.algorithms.client_rows import Guesses
from fedloom.messages import Weighted


@dataclass
class Accounts:
    bytes_up: int = 0
    bytes_down: int = 0
    losses: list[tuple[Weighted, Weighted]] = field(default_factory=list)  # the mean loss, and the first batch's
    guesses: list[Guesses] = field(default_factory=list)
    used: set[int] = field(default_factory=set)
    left_out: dict[int, str] = field(default_factory=dict)
    used_server_labels: bool = False
    is_secret: bool = False  # who took part

    def mean_losses(self) -> tuple[float, float] | None:
        loss, first = add_up([(Weighted(0.0, 0.0),) * 2, *self.losses])
        return (loss.mean, first.mean) if loss.weight else None

    def pseudo_labels(self) -> dict[str, float]:
        """The share of the unlabelled rows seen that got one; and where that is known, the share that was right."""
        total = add_up([Guesses(), *self.guesses])
        shares = {"share": (total.kept, total.seen), "right": (total.right, total.checked)}
        return {name: part / whole for name, (part, whole) in shares.items() if whole}
