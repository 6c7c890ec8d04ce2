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
    if kind != "flip":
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
    """Takes rows x channels x height x width, in any unit. Warps, blurs or sharpens, recolours, and covers a patch."""
    count, channels, height, width = images.shape
    images = _warp(images.float().contiguous(), rng)

    def draw(reach: float, share: float = 0.8) -> Tensor:
        values = rng.uniform(-reach, reach, count) * (rng.random(count) < share)
        return images.new_tensor(values).view(-1, 1, 1, 1)

    blurred = functional.avg_pool2d(functional.pad(images, (1, 1, 1, 1), mode="replicate"), 3, 1)
    images = images.lerp_(blurred, draw(1.0, 0.5) - 0.2)  # warping has blurred them a little
    grey, level = images.mean(1, keepdim=True), images.mean((1, 2, 3), keepdim=True)
    spread = (grey - level).square().mean((1, 2, 3), keepdim=True).sqrt()
    tint = images.new_tensor(rng.normal(0, 0.15, (count, channels, 1, 1)))
    images = images.lerp_(grey, draw(1.0)).add_(spread * tint).lerp_(level, draw(0.6)).add_(spread * draw(0.9))
    reach = rng.uniform(0.05, 0.25, (count, 1))
    down, across = (
        torch.from_numpy(abs((np.arange(side) + 0.5) / side - rng.random((count, 1))) < reach)
        for side in (height, width)
    )
    return torch.where((down[:, None, :, None] & across[:, None, None, :]).to(images.device), level, images)


def _warp(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Turns half of them by up to 22 degrees, shears half, and zooms and stretches most."""
    count, _, height, width = images.shape
    reaches, shares = np.array([[np.pi / 8, 0.25, 0.3, 0.15], [0.5, 0.5, 0.8, 0.8]])[..., None]
    angle, shear, zoom, stretch = rng.uniform(-1, 1, (4, count)) * reaches * (rng.random((4, count)) < shares)
    cos, sin, aspect = np.cos(angle), np.sin(angle), height / width
    scales = np.exp(np.array([zoom + stretch, zoom - stretch]) - 0.05)[:, None]
    rows = np.array([[cos, (shear - sin) * aspect, 0 * cos], [sin / aspect, cos, 0 * cos]]) * scales
    grid = functional.affine_grid(images.new_tensor(rows).permute(2, 0, 1), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
