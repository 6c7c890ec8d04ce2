"""Mirrors metrics.jsonl for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.errors import missing_extra
from fedloom.job.loading import dotted


def require_tensorboard() -> Any:
    with missing_extra("tensorboard", "tensorboard = true"):
        from torch.utils.tensorboard import SummaryWriter
    return SummaryWriter


class TensorBoardLog:
    def __init__(self, folder: Path) -> None:
        self._open = lambda done: require_tensorboard()(folder, purge_step=done + 1, flush_secs=5)
        self._writer: Any = None

    def started(self, plan: object, done: int, processes: int) -> None:
        self._writer = self._open(done)

    def round_ended(self, line: Mapping[str, Any]) -> None:
        assert self._writer
        for key, value in dotted(line):
            if key != "round":
                self._writer.add_scalar(key.replace(".", "/"), value, line["round"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
