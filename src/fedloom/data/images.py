"""Image columns as arrays of rows x height x width x channels."""

import io
from collections.abc import Sequence

import numpy as np

from fedloom.data.table import Array, Pictures, Table
from fedloom.errors import FedloomError

# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "LA", "I;16")


def pixels(table: Table, name: str, size: Sequence[int] | None = None, channels: int | None = None) -> Array:
    """Files are decoded to `size` (height, width); by default to the size of the first."""
    column = table.column(name)
    if isinstance(column, Pictures):
        return _decode(table, column, size, channels)
    array = table.numbers(name)
    if array.ndim not in (3, 4):
        raise FedloomError(f"{table.name}: column {name!r} does not hold images. Check data.input and data.task.")
    if array.ndim == 3:
        array = array[..., None]
    elif array.shape[3] > 4 or array.shape[1] < array.shape[3]:
        array = np.moveaxis(array, 1, 3)
    wanted = (*(size or array.shape[1:3]), channels or array.shape[3])
    if array.shape[1:] != wanted:
        raise FedloomError(
            f"{table.name}: the images have height, width and channels {array.shape[1:]}, but the run needs {wanted}. "
            "Resize the arrays."
        )
    if array.dtype.kind == "f":
        table.refuse(~np.isfinite(array), "the image holds NaN or infinity. Correct or remove the row.")
    return np.ascontiguousarray(array, np.uint8 if array.dtype == np.uint8 else np.float32)


def _decode(table: Table, column: Pictures, size: Sequence[int] | None, channels: int | None) -> Array:
    from PIL import Image, ImageOps, UnidentifiedImageError

    decoded = np.empty((0, 0, 0, 0), np.uint8)
    for row, file in enumerate(column.files):
        try:
            image: Image.Image = Image.open(io.BytesIO(file or b""), formats=_FORMATS)
            if "exif" in image.info:
                image = ImageOps.exif_transpose(image)
            if image.mode == "I;16":  # converting would clip it at 255
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if row == 0:
                decoded = np.empty((len(column), *(size or image.size[::-1]), channels or 1), np.uint8)
            if channels is None and decoded.shape[3] == 1 and image.mode not in _GREY_MODES:
                decoded = decoded.repeat(3, axis=3)
            _, height, width, depth = decoded.shape
            if image.mode != (mode := "L" if depth == 1 else "RGB"):
                image = image.convert(mode)
            if image.size != (width, height):
                image = image.resize((width, height), Image.Resampling.BILINEAR)
            decoded[row] = np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, depth)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "not an image file" if isinstance(error, UnidentifiedImageError) else error
            raise table.error_at(row, f"the image cannot be read ({reason}). Replace or remove the row.") from None
    return decoded
