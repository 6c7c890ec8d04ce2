"""Linear, fully connected and small convolutional models."""

import math
from typing import Literal

from torch import nn

from fedloom.job.schema import Count, Fraction
from fedloom.job.settings import JobError
from fedloom.models.architecture import Architecture


def image_shape(input_shape: list[int], least_side: int = 1) -> list[int]:
    if len(input_shape) != 3 or min(input_shape[1:]) < least_side:
        raise JobError(
            f"model.name: this model needs images of at least {least_side} x {least_side} pixels, "
            f'but a row has shape {input_shape}. Use "mlp" or "linear".'
        )
    return input_shape


class Linear(Architecture):
    def build(self, input_shape: list[int], outputs: int) -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), outputs))


class Mlp(Architecture):
    hidden: list[Count] = [200, 200]  # noqa: RUF012
    dropout: Fraction = 0.0
    norm: Literal["none", "batch", "layer"] = "none"

    def build(self, input_shape: list[int], outputs: int) -> nn.Module:
        layers: list[nn.Module] = [nn.Flatten()]
        width = math.prod(input_shape)
        for size in self.hidden:
            layers.append(nn.Linear(width, size))
            if self.norm != "none":
                layers.append(nn.BatchNorm1d(size) if self.norm == "batch" else nn.LayerNorm(size))
            layers += [nn.ReLU(), nn.Dropout(self.dropout)] if self.dropout else [nn.ReLU()]
            width = size
        return nn.Sequential(*layers, nn.Linear(width, outputs))


class Cnn(Architecture):
    """Two convolutions, one pooling and two linear layers: the CIFAR-10 model of pfl-research's benchmark."""

    width: Count = 32
    hidden: Count = 128

    def build(self, input_shape: list[int], outputs: int) -> nn.Module:
        channels, height, width = image_shape(input_shape, least_side=6)
        return nn.Sequential(
            nn.Conv2d(channels, self.width, 3),
            nn.ReLU(),
            nn.Conv2d(self.width, 2 * self.width, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Dropout(0.25),
            nn.Flatten(),
            nn.Linear(2 * self.width * ((height - 4) // 2) * ((width - 4) // 2), self.hidden),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(self.hidden, outputs),
        )
