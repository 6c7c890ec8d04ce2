"""What an algorithm is, and what its server half may do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np

from fedloom.algorithms.server_rows import ServerRows
from fedloom.job.settings import Settings
from fedloom.messages import Record
from fedloom.tasks.task import ClientScores, Task
from fedloom.training.learner import Learner
from fedloom.training.lesson import Trained
from fedloom.weights import Update, Weights

Split = Literal["validation", "test"]
ClientStep = Callable[..., Any]


class State(Record):
    """All that the server keeps between rounds. Subclass it to keep more. Never change its tensors in place."""

    weights: Weights


class Scores(Record):
    metrics: dict[str, float]
    details: dict[str, Any]
    by_client: ClientScores | None = None  # given only where clients have models of their own


@dataclass(frozen=True)
class Situation:
    """What an algorithm's defaults may depend on."""

    task: Task
    server_labels: int
    client_labels: int  # of all clients together
    client_rows: float  # of a mean client, labelled or not
    adam_rate: float  # one that suits the model
    from_scratch: bool  # it is neither pretrained nor for text
    weak_views: str  # for train.augment
    strong_views: str


class Server(Protocol):
    """The server's view of one round."""

    round: int
    cohort: list[int]  # the clients drawn for this round
    client_count: int
    row_count: int  # of all clients together
    per_round: int
    unlabeled_batch_size: int
    rng: np.random.Generator

    @property
    def listed(self) -> list[int]:
        """The clients whose own scores are reported: all, or a fixed random sample."""

    @property
    def learner(self) -> Learner: ...

    @property
    def threads(self) -> int:
        """How many of its own it may keep busy while the clients wait."""

    @property
    def annealing(self) -> float:
        """Falls from 1 along a cosine, over train.decay_rounds or else all rounds."""

    @property
    def progress(self) -> float:
        """Rises to 1 over the same rounds."""

    @property
    def has_labels(self) -> bool: ...

    @property
    def labeled(self) -> ServerRows: ...

    @property
    def unlabeled(self) -> ServerRows: ...

    def held_out(self, split: Split) -> ServerRows | None:
        """None unless the server itself holds those rows."""

    def sum(self, step: ClientStep, message: Any = None, clients: Sequence[int] | None = None) -> Any:
        """Runs `step(client, message)` at each client of the cohort and adds the replies."""

    def gather(
        self,
        step: ClientStep,
        message: Any = None,
        clients: Sequence[int] | None = None,
        *,
        each: Mapping[int, Any] | None = None,
    ) -> dict[int, Any]:
        """Returns the single replies by client. With `each`, those clients get their own message."""

    def combine(self, replies: Sequence[Any]) -> Any:
        """What `sum` would have made of these gathered replies."""

    def bounded(self, update: Update) -> Update:
        """After the job's stages, such as aggregation.clip. An `Update` in a reply has been through them already."""

    def train(self, weights: Weights, **changes: Any) -> Trained:
        """Trains on the server's labelled rows. Takes what `Client.train` takes."""

    def score(self, weights: Weights, split: Split) -> Scores: ...


class Algorithm(Settings):
    """Both halves of a method. Annotated class attributes are its parameters, set under [algorithm] in a job."""

    client_steps: ClassVar[tuple[str, ...]] = ("train",)  # the only methods that a client will run
    gathers: ClassVar[bool] = False  # it needs single replies
    needs_mean: ClassVar[bool] = False  # its arithmetic fails under a rule such as the median
    needs_sgd: ClassVar[bool] = False
    needs_classes: ClassVar[bool] = False  # one for each row
    takes_labels: ClassVar[bool] = False  # it uses the server's labelled rows, if there are any
    takes_unlabeled: ClassVar[bool] = False  # its clients learn from their rows without a label too
    sends_more: ClassVar[bool] = False  # than one Update in a round, which is all that client-level DP covers
    reads_rows: ClassVar[bool] = False  # in other ways than by `client.train`, which is all that record-level DP covers
    sends_updates: ClassVar[bool] = True  # else it has a form of its own, which no stage can change
    client_momentum: ClassVar[float] = 0.9  # the default for train.momentum
    federated: ClassVar[bool] = True  # else it is a bound: nothing travels, so nobody drops out
    asks_clients: ClassVar[bool] = True  # else the server trains alone
    pools_rows: ClassVar[bool] = False  # one client holds every row
    shares_model: ClassVar[bool] = True  # else its scores depend on the clients' state
    discloses: ClassVar[tuple[str, ...]] = ()  # to a site's operator: what leaves beside the change and the loss
    text_defaults: ClassVar[dict[str, Any]] = {}  # of its parameters, for text and pretrained models

    @property
    def keeps_unlabeled(self) -> bool:
        """Clients' rows without a label stay in the run, if only for the preprocessing."""
        return self.takes_unlabeled or not self.asks_clients

    @property
    def needs_labels(self) -> bool:
        """At the server. A job that lacks what its algorithm needs is refused before it starts."""
        return False

    @property
    def needs_unlabeled(self) -> bool:
        return False

    @property
    def needs_last_layer(self) -> bool:
        """A linear one."""
        return False

    def suited(self, situation: Situation) -> Self:
        """With the parameters filled in whose defaults depend on the data and the model."""
        return self

    def train_defaults(self, situation: Situation) -> dict[str, Any]:
        """For keys of [train] that the job leaves unset, unless it sets an optimiser or a rate."""
        return {}

    def planned_rounds(self) -> int | None:
        """The default for `rounds`, if the algorithm has one of its own."""
        return None

    def server_gain(self) -> float:
        """How many times a steady change is applied in the end. The default train.lr allows for it."""
        return 1.0

    def start(self, weights: Weights) -> State:
        return State(weights)

    def round(self, state: Any, server: Server) -> State:
        """Returns the next state."""
        raise NotImplementedError

    def score(self, state: Any, server: Server, split: Split) -> Scores:
        return server.score(state.weights, split)

    def feature_sums(self, client: Any, weights: Weights) -> Any:
        """The client step from which a pretrained classifier's head is fitted, whatever the algorithm."""
        return client.feature_sums(weights)

    async def personal_outcome(self, client: Any, message: tuple[Weights, bool]) -> Any:
        """The client step that scores a personal model on the client's own rows, and if asked returns it too."""
        own = await client.personal_model(message[0])
        return client.own_scores(own), own if message[1] else None
