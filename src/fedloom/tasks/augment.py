"""Random views of a whole batch of images."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn import functional

from fedloom.data.table import Array


def augment(images: Array, kind: str, rng: np.random.Generator) -> Array:
    """Takes rows x height x width x channels. A crop shifts by up to an eighth of the side and fills with zeros."""
    count, height, width, channels = images.shape
    # With one item for each pixel, numpy moves whole pixels.
    pixels = np.ascontiguousarray(images).view(np.dtype((np.void, channels * images.itemsize)))[..., 0]
    if "crop" in kind or "strong" in kind:
        down, across = max(1, height // 8), max(1, width // 8)
        padded = np.zeros((count, height + 2 * down, width + 2 * across), pixels.dtype)
        padded[:, down:-down, across:-across] = pixels
        windows = sliding_window_view(padded, (height, width), axis=(1, 2))
        pixels = windows[
            np.arange(count), rng.integers(2 * down + 1, size=count), rng.integers(2 * across + 1, size=count)
        ]
    if "flip" in kind:
        mirrored = rng.random(count) < 0.5
        pixels = pixels.copy()
        pixels[mirrored] = pixels[mirrored, :, ::-1]
    return np.ascontiguousarray(pixels).view(images.dtype).reshape(images.shape)


def distort(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Takes rows x channels x height x width, in any unit. Each warp, change of colour and patch hits half of them."""
    count, _, height, width = images.shape
    images = images.float().contiguous()

    def draw(reach: float, share: float = 0.5) -> Tensor:
        values = rng.uniform(-reach, reach, count) * (rng.random(count) < share)
        return images.new_tensor(values).view(-1, 1, 1, 1)

    if len(warped := np.flatnonzero(rng.random(count) < 0.5)):
        images[warped] = _warp(images[warped], rng)
    grey, level = images.mean(1, keepdim=True), images.mean((1, 2, 3), keepdim=True)
    spread = (grey - level).square().mean((1, 2, 3), keepdim=True).sqrt()
    images = torch.lerp(images, grey, draw(0.8))
    images = images.lerp_(level, draw(0.5)).add_(spread * draw(0.8))
    reach, is_covered = rng.uniform(0, 0.25, count), rng.random(count) < 0.5
    down, across = (
        torch.from_numpy(abs((np.arange(side) + 0.5) / side - rng.random((count, 1))) < (reach * is_covered)[:, None])
        for side in (height, width)
    )
    return torch.where((down[:, None, :, None] & across[:, None, None, :]).to(images.device), level, images)


def _warp(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Turns by up to 15 degrees, shears, and stretches each side by up to a fifth."""
    count, _, height, width = images.shape
    angle, shear, *stretch = rng.uniform(-1, 1, (4, count)) * [[np.pi / 12], [0.15], [0.2], [0.2]]
    cos, sin, aspect = np.cos(angle), np.sin(angle), height / width
    rows = np.array([[cos, (shear - sin) * aspect, 0 * cos], [sin / aspect, cos, 0 * cos]]) * np.exp(stretch)[:, None]
    grid = functional.affine_grid(images.new_tensor(rows).permute(2, 0, 1), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
