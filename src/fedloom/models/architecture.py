"""What a task asks of a model, and the base of the models that a job can name."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fedloom.job.settings import Settings


@dataclass(frozen=True)
class Need:
    task: str
    shape: list[int]  # of one row; for text, the size of the vocabulary
    outputs: int
    labels: list[str] | None = None
    vocabulary: list[str] | None = None  # the last of the ids, in order
    tokenizer: Any = None
    is_trained: bool = False  # every weight is in the model's folder
    generation: dict[str, int] | None = None


class Architecture(Settings):
    def build(self, input_shape: list[int], outputs: int) -> nn.Module:
        raise NotImplementedError

    def build_for(self, name: str, need: Need) -> nn.Module:
        return self.build(need.shape, need.outputs)
