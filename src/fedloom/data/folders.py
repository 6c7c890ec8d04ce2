"""Folders of images, laid out as CLASS/IMAGE."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedloom.data.arrays import from_arrays
from fedloom.data.images import IMAGE_SUFFIXES
from fedloom.data.table import Pictures, Source, Table, natural_order

log = logging.getLogger("fedloom")

UNLABELLED_FOLDERS = ("unlabelled", "unlabeled", "unsup")


def is_litter(name: str) -> bool:
    """What operating systems and office programs leave beside people's files."""
    return name.startswith((".", "~$", "__MACOSX")) or name.lower() in ("thumbs.db", "desktop.ini")


def is_image(path: Path) -> bool:
    return path.name.lower().endswith(IMAGE_SUFFIXES)


def files_under(folder: Path) -> list[Path]:
    found, seen = [], set()
    for root, folders, files in os.walk(folder, followlinks=True):
        repeated = (real := os.path.realpath(root)) in seen  # a link that leads in a circle
        seen.add(real)
        folders[:] = [] if repeated else natural_order([name for name in folders if not is_litter(name)])
        found += [] if repeated else [Path(root, name) for name in natural_order(files) if not is_litter(name)]
    return found


def holds_clients(folder: Path, images: Sequence[Path]) -> bool:
    """Whether the layout is CLIENT/CLASS/IMAGE. Class names recur under several clients; other subfolders do not."""
    deep = [parts[:2] for image in images if len(parts := image.relative_to(folder).parts) > 2]
    recurring = Counter(second for _, second in set(deep))
    return (
        2 * len(deep) > len(images)
        and len(recurring) > 1
        and 2 * sum(n > 1 for n in recurring.values()) >= len(recurring)
    )


def read_images(folder: Path, files: Sequence[Path]) -> Table:
    """An image's class is the first folder below `folder`; one that lies outside any is unlabelled."""
    images = [file for file in files if is_image(file)]
    if stray := [file for file in files if not is_image(file)]:
        log.warning(
            f"{folder}: skipped {len(stray)} files that are not images, such as {stray[0].relative_to(folder)}."
        )
    paths = [image.relative_to(folder) for image in images]
    labels = [
        path.parts[0] if len(path.parts) > 1 and path.parts[0].lower() not in UNLABELLED_FOLDERS else ""
        for path in paths
    ]
    names = np.array([path.as_posix() for path in paths], object)
    columns = from_arrays({"label": np.array(labels)}, str(folder)).columns
    return Table.of({"image": Pictures(np.array(images, object)), **columns}, Source(str(folder), names))
