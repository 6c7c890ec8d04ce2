"""Every key of a job. A key left as None gets a default that suits the data, the model and the algorithm."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fedloom.job.settings import Part, Settings

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Name = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
Names = Annotated[list[Name], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
Optimizer = Literal["sgd", "adam", "adamw"]
Views = Literal["none", "weak", "strong", "crop", "flip", "crop-flip", "strong-flip"]
TextTaskName = Literal["text-classification", "sequence-tagging", "question-answering", "seq2seq", "language-modeling"]
TaskName = Literal["image-classification", "tabular-classification", "tabular-regression", TextTaskName]
TEXT_TASKS: tuple[str, ...] = get_args(TextTaskName)
VERTICAL_ALGORITHMS = ("vertical-logistic", "vertical-linear", "secureboost", "transfer", "align")


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f'{name!r} is no encoding. Try "utf-8", "cp1252" or "utf-16".') from None
    return name


def _rising(bounds: list[int]) -> list[int]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the smaller bound first, as in [20, 100].")
    return bounds


def _apart(bounds: list[float]) -> list[float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("give a lower bound and then a higher one, as in [0, 100].")
    return bounds


def _count_or_all(value: Any) -> Any:
    if value != "all" and not (type(value) is int and value >= 0):
        raise ValueError('give a whole number from 0 on, or "all".')
    return value


class Reading(Settings):
    """Settles what a file leaves in doubt."""

    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    delimiter: Annotated[str, Field(pattern=r"^[\t -!#-~]$")] | None = None
    header_row: Annotated[int, Field(ge=0)] | None = None
    sheet: Name | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    missing: Names | None = None
    image_folder: str | None = None
    lazy_images: bool | None = None
    dialogue: Name | None = None
    preprocess: str | None = None


class Data(Reading):
    task: TaskName | None = None
    own_task: str | None = None
    train: Names | None = None
    test: Names | None = None
    validation: Names | None = None
    input: Names | None = None
    label: Name | None = None
    id: Name | None = None
    group: Name | Literal[False] | None = None
    ignore: Names | None = None
    categorical: Names | None = None
    classes: list[str | int] | None = None
    scale: bool | None = None
    ranges: dict[str, Annotated[list[float], Field(min_length=2, max_length=2), AfterValidator(_apart)]] | None = None
    categories: dict[str, Annotated[Names, Field(min_length=1)]] | None = None
    image_size: Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None
    max_length: Annotated[int, Field(ge=8)] | None = None
    max_target_length: Annotated[int, Field(ge=2)] | None = None
    prefix: str | None = None
    beams: Annotated[int, Field(ge=1, le=64)] | None = None
    test_fraction: Fraction | None = None
    validation_fraction: Fraction | None = None
    imbalance: Annotated[float, Field(ge=1)] = 1.0
    shots: Annotated[list[Count], Field(min_length=2, max_length=2), AfterValidator(_rising)] | None = None
    split_seed: Seed | None = None
    overlap: Count | None = None

    @property
    def has_classes(self) -> bool:
        """Each row has one class."""
        return str(self.task).endswith("-classification") and not self.own_task


class Party(Reading):
    train: Names | None = None
    test: Names | None = None
    label: Name | None = None
    id: Name | None = None
    input: Names | None = None
    ignore: Names | None = None
    categorical: Names | None = None


class Server(Settings):
    labels_per_class: Whole = 0
    labeled: Names | None = None
    unlabeled: Names | None = None
    unlabeled_rows: Count | None = None
    unlabeled_batch_size: Count | None = None
    rebalance: Literal["crt", "tau-norm", "lws"] | None = None

    @property
    def has_labels(self) -> bool:
        return bool(self.labels_per_class or self.labeled)

    @property
    def row_settings(self) -> dict[str, Any]:
        """Those that decide which rows the server has."""
        return self.model_dump(exclude={"unlabeled_batch_size", "rebalance"})


class Clients(Settings):
    count: Count | None = None
    per_round: Count | None = None
    dropout: Share = 0.0
    partition: Part | None = None
    labels_per_class: Annotated[int | Literal["all"], BeforeValidator(_count_or_all)] | None = None
    own_test_rows: bool | None = None
    faulty: Part | None = None

    @property
    def kept_labels(self) -> int | None:
        """Of each class at each client; None if no label is hidden."""
        return None if self.labels_per_class == "all" else self.labels_per_class


class Stream(Settings):
    parts: Count = 10
    rounds: Count = 10  # for each part


class Train(Settings):
    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Count | None = None
    optimizer: Optimizer | None = None
    lr: NonNegative | None = None
    momentum: Fraction | None = None
    nesterov: bool = False
    weight_decay: NonNegative | None = None
    clip_gradient: NonNegative | None = None
    schedule: Literal["constant", "cosine"] | None = None
    decay_rounds: Count | None = None
    augment: Views | None = None
    loss: str | None = None
    gamma: NonNegative | None = None
    step: str | None = None
    eps: Positive | None = None
    embedding_gain: Positive | None = None
    warmup: Fraction | None = None
    by_length: bool | None = None
    recipe: Literal["fednlp"] | None = None
    stream: Stream | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("set epochs or steps, not both.")
        if self.loss and self.step:
            raise ValueError("set loss or step, not both: a step computes its own loss.")
        if self.gamma is not None and self.loss != "focal":
            raise ValueError('gamma belongs to loss = "focal". Remove it.')
        if self.optimizer not in (None, "sgd") and (self.momentum or self.nesterov):
            raise ValueError(f"momentum and nesterov belong to sgd, not {self.optimizer}. Remove them.")
        if self.nesterov and self.momentum == 0:
            raise ValueError("nesterov needs a momentum above 0.")
        return self


class Compress(Settings):
    bits: Literal[4, 8] | None = None
    top: Annotated[float, Field(gt=0, le=1)] | None = None
    feedback: bool = True

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.bits or self.top):
            raise ValueError("set bits, top or both, as in { top = 0.1, bits = 4 }.")
        return self


class Aggregation(Settings):
    rule: Part = Part(name="mean")
    clip: Positive | None = None
    compress: Compress | None = None


class Stop(Settings):
    metric: str | None = None
    target: float | None = None
    patience: Count | None = None
    min_delta: NonNegative = 0.0
    every: Count = 1


class Runtime(Settings):
    name: Literal["local", "ray", "mpi", "grpc", "mqtt"] | None = None
    workers: Count | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    batch_clients: bool = True
    gpus: dict[str, list[Annotated[int, Field(ge=0)]]] | None = None
    address: str | None = None
    broker: str | None = None
    broker_tls: bool = False

    @property
    def has_sites(self) -> bool:
        return self.name in ("grpc", "mqtt")


class Deploy(Settings):
    """All but the quorum are seconds."""

    quorum: Count | None = None
    deadline: Positive = 3600.0
    grace: NonNegative = 30.0
    wait: Positive = 86400.0
    silence: Annotated[float, Field(ge=1, le=86400)] | None = None


class Dp(Settings):
    epsilon: Annotated[float, Field(gt=0, le=1000)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    level: Literal["client", "record"] | None = None
    rounds: Count | None = None
    clip: Positive | None = None
    rate: Annotated[float, Field(gt=0, le=1)] | None = None


class Canaries(Settings):
    count: Annotated[int, Field(ge=1, le=1000)] = 10
    length: Annotated[int, Field(ge=2)] = 5
    clients: Count = 1
    repeats: Annotated[int, Field(ge=1, le=10_000)] = 10


class Privacy(Settings):
    secure_aggregation: bool | None = None
    dp: Dp | None = None
    audit: bool | None = None
    canaries: Canaries | None = None

    @property
    def hides_rows(self) -> bool:
        return self.dp is not None and self.dp.level == "record"

    @property
    def hides_clients(self) -> bool:
        return self.dp is not None and self.dp.level != "record"


class Job(Settings):
    seed: Seed = 0
    rounds: Count | None = None
    eval_every: Annotated[int, Field(ge=0)] | None = None
    tensorboard: bool = False
    data: Data = Data()
    parties: dict[str, Party] | None = None
    server: Server = Server()
    clients: Clients = Clients()
    model: Part | None = None
    train: Train = Train()
    algorithm: Part | None = None
    personal: Part | None = None
    aggregation: Aggregation = Aggregation()
    stop: Stop = Stop()
    runtime: Runtime = Runtime()
    deploy: Deploy = Deploy()
    privacy: Privacy = Privacy()
    compare: dict[str, dict[str, Any]] = Field(default_factory=dict)
