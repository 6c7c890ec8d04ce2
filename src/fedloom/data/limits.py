"""Limits well above real use, so that a broken or hostile file is refused before it fills the memory."""

import gzip
import io
import zipfile
from pathlib import Path
from typing import IO, Any

from fedloom.errors import FedloomError

MOST_COLUMNS = 100_000
MOST_CLASSES = 50_000
MOST_PIXELS = 120_000_000  # of one image
MOST_BYTES = 32 << 30  # of one file when unpacked, and of one set of decoded images
_MOST_RATIO = 400  # unpacked to packed; deflate cannot pass 1,032, and real data stays far below
_ANY_RATIO_BYTES = 128 << 20


def check_columns(name: object, count: int) -> None:
    if count > MOST_COLUMNS:
        raise FedloomError(f"{name} has {count:,} columns; the limit is {MOST_COLUMNS:,}. Store vectors as one array.")


def check_unpacked(name: object, unpacked: int, packed: int | None = None) -> None:
    if unpacked > MOST_BYTES:
        raise FedloomError(f"{name} unpacks to more than the limit of {MOST_BYTES >> 30} GB. Split it.")
    if packed is not None and unpacked > max(_ANY_RATIO_BYTES, _MOST_RATIO * packed):
        raise FedloomError(
            f"{name} unpacks to more than the limit of {_MOST_RATIO} times its size. "
            "If it is sound, store it uncompressed."
        )


def check_archive(name: object, file: IO[bytes]) -> None:
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
        check_unpacked(name, sum(member.file_size for member in members), sum(m.compress_size for m in members))
    file.seek(0)


class _WatchedGzip(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(1 << 22), b""))
        return self._checked(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._checked(super().read1(size))

    def _checked(self, data: bytes) -> bytes:
        packed: Any = self.fileobj
        check_unpacked(self.name, self.tell(), packed.tell())
        return data


def open_binary(path: Path) -> Any:
    """The file's content, unpacked if its name ends in .gz."""
    return _WatchedGzip(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_seekable(path: Path) -> IO[bytes]:
    if path.suffix.lower() != ".gz":
        return path.open("rb")
    with open_binary(path) as file:
        return io.BytesIO(file.read())
