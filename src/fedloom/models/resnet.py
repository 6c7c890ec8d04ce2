"""Residual networks (He et al. 2016)."""

import math
from typing import ClassVar, Literal

from torch import Tensor, nn

from fedloom.job.schema import Count
from fedloom.models.architecture import Architecture
from fedloom.models.simple import image_shape

_LARGE_IMAGE = 64  # above this side, the stem shrinks the image four times, as for ImageNet


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


class ResNet(Architecture):
    width: Count = 64
    norm: Literal["batch", "group"] = "batch"
    depths: ClassVar[tuple[int, ...]]
    bottleneck: ClassVar[bool] = False

    def build(self, input_shape: list[int], outputs: int) -> nn.Module:
        channels, *sides = image_shape(input_shape)
        if min(sides) > _LARGE_IMAGE:
            layers = [*self._convolution(channels, self.width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        else:
            layers = [*self._convolution(channels, self.width, 3), nn.ReLU(inplace=True)]
        channels = self.width
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                block, channels = self._block(channels, self.width * 2**stage, 2 if stage and not index else 1)
                layers.append(block)
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs))

    def _block(self, inputs: int, width: int, stride: int) -> tuple[nn.Module, int]:
        if self.bottleneck:
            outputs, plan = 4 * width, [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        else:
            outputs, plan = width, [(inputs, width, 3, stride), (width, width, 3, 1)]
        body = [layer for sizes in plan for layer in (*self._convolution(*sizes), nn.ReLU(inplace=True))][:-1]
        shortcut = [] if inputs == outputs and stride == 1 else self._convolution(inputs, outputs, 1, stride)
        return Residual(nn.Sequential(*body), nn.Sequential(*shortcut)), outputs

    def _convolution(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
        norm = nn.BatchNorm2d(outputs) if self.norm == "batch" else nn.GroupNorm(math.gcd(2, outputs), outputs)
        return [convolution, norm]


class ResNet8(ResNet):
    width: Count = 16
    depths = (1, 1, 1)


class ResNet18(ResNet):
    depths = (2, 2, 2, 2)


class ResNet50(ResNet):
    depths = (3, 4, 6, 3)
    bottleneck = True
