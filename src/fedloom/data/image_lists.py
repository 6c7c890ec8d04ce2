"""Lists of images, as ImageNet-LT has them: on each line a path, then white space and the class."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedloom.data.images import IMAGE_SUFFIXES
from fedloom.data.reading import Options
from fedloom.data.table import Source, Table
from fedloom.data.text_files import read_lines
from fedloom.data.values import text_of
from fedloom.errors import FedloomError

_ENDINGS = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LINE = re.compile(rf'"?(?P<image>[^\t"]+?(?:{_ENDINGS}))"?(?:\s+(?P<label>[^\t]+))?', re.IGNORECASE)


def looks_like_image_list(lines: Sequence[str]) -> bool:
    """A table with a header does not, since its first line names no image."""
    found = [bool(_LINE.fullmatch(line.strip())) for line in lines if line.strip()]
    return bool(found) and found[0] and 2 * sum(found) > len(found)


def read_image_list(path: Path, options: Options) -> Table:
    from fedloom.data.cells import typed

    lines = enumerate(read_lines(path, options.settings.encoding), 1)
    rows = {number: _LINE.fullmatch(line.strip()) for number, line in lines if line.strip()}
    found = [row for row in rows.values() if row]
    for number in (number for number, row in rows.items() if not row):
        raise FedloomError(f"{path}, row {number}: it should hold an image's path, and after a space its class.")
    columns = {name: text_of([row[name] for row in found]) for name in ("image", "label")}
    return typed(Table.of(columns, Source(str(path), np.array(list(rows)))), options, path.parent)
