"""Tables from named arrays: npz files and arrays in memory."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedloom.data.limits import check_archive, open_seekable
from fedloom.data.table import Array, Column, Dates, Source, Table, Text, Unusable
from fedloom.errors import FedloomError


def read_npz(path: Path) -> Table:
    try:
        with open_seekable(path) as file:
            check_archive(path, file)
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except (ValueError, MemoryError, zipfile.BadZipFile) as error:
        raise FedloomError(
            f"{path} is not a readable npz file ({error}). Save arrays of numbers or text with numpy.savez."
        ) from None
    return from_arrays(arrays, str(path))


def from_arrays(arrays: Mapping[str, Array], name: str) -> Table:
    """Rows count from 0, as in numpy."""
    lengths = {key: len(array) if array.ndim else 0 for key, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{key} has {length}" for key, length in lengths.items())
        raise FedloomError(f"{name}: every array needs one entry for each row, but {found}.")
    source = Source(name, range(max(lengths.values(), default=0)))
    return Table.of({key: _column(array) for key, array in arrays.items()}, source)


def _column(array: Array) -> Column:
    if array.dtype.kind in "biuf":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.kind == "M" and array.ndim == 1:
        return Dates((array - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if array.dtype.kind in "USO" and array.ndim and array.size == len(array):
        values = array.ravel()
        text = np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)
        names, codes = np.unique(text, return_inverse=True)
        gaps = (text == "") | (values != values) | (values == None)  # noqa: E711
        return Text(np.where(gaps, -1, codes), names.tolist())
    return Unusable(f"values of type {array.dtype}")
