"""The two convolutional models of FedMatch's papers. Neither normalises its activations."""

import itertools

from torch import Tensor, nn

from fedloom.job.schema import Count
from fedloom.models.architecture import Architecture
from fedloom.models.simple import image_shape

_TRUNCATED_SPREAD = 0.8796  # the standard deviation that is left of a unit normal cut off at two


class Skip(nn.Module):
    def __init__(self, *body: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class ResNet9(Architecture):
    width: Count = 64

    def build(self, input_shape: list[int], outputs: int) -> nn.Module:
        channels, width = image_shape(input_shape, least_side=8)[0], self.width

        def convolutions(*sizes: int) -> list[nn.Module]:
            pairs = [(nn.Conv2d(*own, 3, padding=1, bias=False), nn.ReLU()) for own in itertools.pairwise(sizes)]
            return list(itertools.chain(*pairs))

        return _initialised(
            *convolutions(channels, width, 2 * width),
            nn.MaxPool2d(2),
            Skip(*convolutions(*[2 * width] * 3)),
            *convolutions(2 * width, 4 * width),
            nn.MaxPool2d(2),
            *convolutions(4 * width, 8 * width),
            nn.MaxPool2d(2),
            Skip(*convolutions(*[8 * width] * 3)),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
            nn.Linear(8 * width, outputs, bias=False),
        )


class AlexNet(Architecture):
    width: Count = 64
    hidden: Count = 2048

    def build(self, input_shape: list[int], outputs: int) -> nn.Module:
        channels, height, width = image_shape(input_shape, least_side=19)
        layers: list[nn.Module] = []
        for kernel, size in ((4, self.width), (3, 2 * self.width), (2, 4 * self.width)):
            layers += [nn.Conv2d(channels, size, kernel), nn.ReLU(), nn.MaxPool2d(2)]
            channels, height, width = size, (height - kernel + 1) // 2, (width - kernel + 1) // 2
        return _initialised(
            *layers,
            nn.Flatten(),
            nn.Linear(channels * height * width, self.hidden),
            nn.ReLU(),
            nn.Linear(self.hidden, self.hidden),
            nn.ReLU(),
            nn.Linear(self.hidden, outputs),
        )


def _initialised(*layers: nn.Module) -> nn.Module:
    """Weights are truncated normal, with a variance of 1 / fan-in."""
    model = nn.Sequential(*layers)
    for weight in (own for own in model.parameters() if own.ndim > 1):
        spread = weight[0].numel() ** -0.5 / _TRUNCATED_SPREAD
        nn.init.trunc_normal_(weight, std=spread, a=-2 * spread, b=2 * spread)
    return model
