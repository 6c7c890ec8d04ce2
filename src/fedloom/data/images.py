"""Image columns as arrays of rows x height x width x channels."""

import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.limits import MOST_BYTES, MOST_PIXELS
from fedloom.data.table import Array, Pictures, Table
from fedloom.errors import FedloomError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L")
_SAMPLE = 300
_THREADED_PIXELS = 128 * 128  # smaller images are all Python, where threads only get in each other's way
_MOST_DECODED_BYTES = 512 << 20  # of one table's images; larger sets are decoded batch by batch
_BLOCK = 64  # images

Blame = Callable[[int, str], FedloomError]  # from a row and what is wrong with it


def usual_shape(table: Table, name: str, longest_side: int) -> list[int]:
    """Channels, height and width. For files: the commonest size, or a square if sizes vary, within `longest_side`."""
    column = table.column(name)
    if not isinstance(column, Pictures):
        _, height, width, channels = _channels_last(table, name).shape
        return [channels, height, width]
    sizes, coloured = Counter[tuple[int, int]](), False
    for row in _sample(column, _SAMPLE):
        with _opened(column.files[row], partial(table.error_at, row)) as image:
            turned = image.getexif().get(0x0112, 1) > 4 if "exif" in image.info else False
            sizes[image.size if turned else image.size[::-1]] += 1
            coloured = coloured or image.mode not in _GREY_MODES
    (height, width), count = sizes.most_common(1)[0]
    if 2 * count <= sizes.total():
        height = width = int(np.median([max(size) for size in sizes.elements()]))
    factor = min(1, longest_side / max(height, width))
    return [3 if coloured else 1, max(1, round(height * factor)), max(1, round(width * factor))]


def is_faint(table: Table, name: str) -> bool:
    """Whether the files have 16 bits and use only the low ones, as scanners and microscopes do."""
    column = table.column(name)
    if not isinstance(column, Pictures):
        return False
    for row in _sample(column, 30):
        with _opened(column.files[row], partial(table.error_at, row)) as image:
            if not image.mode.startswith("I") or np.asarray(image).max() >= 1 << 14:
                return False
    return True


def _sample(column: Pictures, count: int) -> list[int]:
    return np.linspace(0, len(column) - 1, min(len(column), count)).astype(int).tolist()


def is_lazy(table: Table, name: str, shape: Sequence[int], deep: bool) -> bool:
    if not isinstance(column := table.column(name), Pictures):
        return False
    is_large = len(table) * math.prod(shape) * (4 if deep else 1) > _MOST_DECODED_BYTES
    return is_large if column.lazy is None else column.lazy


def tried_files(table: Table, name: str) -> list[str | bytes]:
    """Each image's path or content. All are decoded once, to a dot, so that a damaged one is found before training."""
    for _ in pixel_blocks(table, name, [1, 1, 1], deep=False):
        pass
    column = table.column(name)
    assert isinstance(column, Pictures)
    return [str(file) if isinstance(file, Path) else file for file in column.files]


def pixel_blocks(table: Table, name: str, shape: Sequence[int], deep: bool) -> Iterator[Array]:
    alone = Table({name: table.column(name)}, table.sources, table.origin)
    for start in range(0, len(table), _BLOCK):
        yield pixels(alone.take(slice(start, start + _BLOCK)), name, shape, deep)


def pixels(table: Table, name: str, shape: Sequence[int], deep: bool = False) -> Array:
    """The images in `shape` (channels, height, width). Files become bytes or, if `deep`, floats on the same scale."""
    channels, height, width = shape
    column = table.column(name)
    if isinstance(column, Pictures):
        _check_room(table, shape)
        return decode_all(column.files.tolist(), shape, deep, table.error_at)
    array = _channels_last(table, name)
    if array.dtype.kind == "f":
        table.refuse(~np.isfinite(array), "the image holds NaN or infinity. Correct or remove the row.")
    array = np.ascontiguousarray(array, np.uint8 if array.dtype == np.uint8 else np.float32)
    if array.shape[1:] == (height, width, channels):
        return array
    if array.shape[3] != channels and not (channels in (1, 3) and array.shape[3] in (1, 3, 4)):
        raise FedloomError(
            f"{table.name}: the images have {array.shape[3]} channels, but the run needs {channels}. Convert them."
        )
    _check_room(table, shape)
    converted = np.empty((len(array), height, width, channels), array.dtype)
    for row, image in enumerate(array):
        converted[row] = _converted_array(image, height, width, channels)
    return converted


def _check_room(table: Table, shape: Sequence[int]) -> None:
    if len(table) * math.prod(shape) > MOST_BYTES:
        raise FedloomError(
            f"{table.name}: the decoded images pass the limit of {MOST_BYTES >> 30} GB. Lower data.image_size."
        )


def _converted_array(image: Array, height: int, width: int, channels: int) -> Array:
    from PIL import Image

    if image.dtype == np.uint8 and image.shape[2] in (1, 3, 4) and channels in (1, 3):
        return _converted(
            Image.fromarray(image[..., 0] if image.shape[2] == 1 else image), False, height, width, channels
        )
    if image.shape[2] > channels:
        image = image[..., :3] if channels == 3 else image[..., :3] @ np.array([[0.299], [0.587], [0.114]])
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(image, 2, 0))
    return np.dstack([np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes])


def _channels_last(table: Table, name: str) -> Array:
    array = table.numbers(name)
    if array.ndim not in (3, 4):
        raise FedloomError(f"{table.name}: column {name!r} does not hold images. Check data.input and data.task.")
    if array.ndim == 3:
        return array[..., None]
    return np.moveaxis(array, 1, 3) if array.shape[1] < array.shape[3] else array


def decode_all(files: Sequence[Any], shape: Sequence[int], deep: bool, blame: Blame) -> Array:
    channels, height, width = shape
    decoded = np.empty((len(files), height, width, channels), np.float32 if deep else np.uint8)

    def decode(row: int) -> int:
        with _opened(files[row], partial(blame, row)) as image:
            area = image.width * image.height
            decoded[row] = _converted(image, deep, height, width, channels)
        return area

    if decode(0) < _THREADED_PIXELS:
        for row in range(1, len(files)):
            decode(row)
        return decoded
    pool = ThreadPoolExecutor(8)
    try:
        list(pool.map(decode, range(1, len(files))))
    finally:
        pool.shutdown(cancel_futures=True)
    return decoded


@contextmanager
def _opened(file: Path | bytes | None, blame: Callable[[str], FedloomError]) -> Iterator[Any]:
    from PIL import Image, UnidentifiedImageError

    which = f"the image {file}" if isinstance(file, Path) else "the image"
    too_large = f"{which} has more than the limit of {MOST_PIXELS:,} pixels. Shrink it."
    if file is None or (isinstance(file, Path) and not file.is_file()):
        raise blame(f"{which} is missing. Paths are relative to the table, or to data.image_folder.")
    try:
        with Image.open(file if isinstance(file, Path) else io.BytesIO(file), formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise blame(too_large)
            yield image
    except Image.DecompressionBombError:
        raise blame(too_large) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = "not an image file" if isinstance(error, UnidentifiedImageError) else error
        raise blame(f"{which} cannot be read ({reason}). Replace or remove it.") from None


def _converted(image: Any, deep: bool, height: int, width: int, channels: int) -> Array:
    from PIL import Image, ImageOps

    if min(image.size) >= 4 * (side := max(height, width)):
        image.draft(None, (2 * side, 2 * side))  # JPEG can skip most of its work
    if "exif" in image.info:
        image = ImageOps.exif_transpose(image)
    if deep and image.mode.startswith("I"):
        floats = Image.fromarray(np.asarray(image, np.float32) / 256)
        return np.asarray(floats.resize((width, height), Image.Resampling.BILINEAR))[..., None]
    if image.mode.startswith("I"):  # 16 bits, which converting would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F" and image.getextrema()[1] <= 1:
        image = image.point(lambda value: value * 255)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != (mode := "L" if channels == 1 else "RGB"):
        image = image.convert(mode)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, channels)


warnings.filterwarnings("ignore", message="Image size .* exceeds limit", module="PIL")  # we have a limit of our own
