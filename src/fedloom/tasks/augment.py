"""Random views of a whole batch of images (rows x height x width x channels)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedloom.data.table import Array


def augment(images: Array, kind: str, rng: np.random.Generator) -> Array:
    """`crop` shifts by up to an eighth of the side and fills with zeros; `flip` mirrors half of the images."""
    count, height, width, channels = images.shape
    # With one item for each pixel, numpy moves whole pixels.
    pixels = np.ascontiguousarray(images).view(np.dtype((np.void, channels * images.itemsize)))[..., 0]
    if "crop" in kind:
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
