"""sent.jsonl: a line for every message that a site sends, written before the message leaves."""

import json
import threading
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedloom import codec
from fedloom.deploy import protocol
from fedloom.deploy.protocol import Message, Reply
from fedloom.messages import Record
from fedloom.runs.folder import as_json
from fedloom.storage import writing
from fedloom.transports.link import Link

_MEANINGS: dict[type, str] = {
    protocol.Hello: "the fedloom version and the site's public key",
    protocol.Enrol: "a request for a certificate",
    protocol.Join: "the names and kinds of the columns",
    protocol.Briefed: "that the site is ready, and whether it has rows to score",
    protocol.Leaving: "that the site leaves, without details",
    protocol.Unusable: "that the site has no usable answer",
    protocol.Held: "the size of an answer",
    protocol.Plain: "an answer that the server can read",
    protocol.Ready: "one-time public keys, and the shape of an answer",
    protocol.Shared: "shares sealed for other sites, and a masked order of magnitude",
    protocol.Masked: "a masked answer",
    protocol.Revealed: "shares that unmask the sum",
    protocol.Attend: "what the party has come for, and a public key for sealing",
    protocol.Done: "that the party has finished",
}
_SHOWN_VALUES = 32


class SentLog:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        with writing(path):
            path.touch(0o600)  # without secure aggregation it holds the site's own statistics

    def send(self, link: Link, message: Message, about: str = "", encoded: codec.Pieces | None = None) -> None:
        """The only way in which a site sends anything."""
        pieces, body = encoded or codec.encode(message), message.body if isinstance(message, Reply) else message
        content = _outline(body, is_readable=isinstance(body, protocol.Plain))
        self._write(type(body).__name__, _MEANINGS[type(body)], about, sum(map(len, pieces)), content)
        link.send(pieces)

    def send_letter(self, link: Link, envelope: Message, letter: Record, meaning: str, to: str) -> None:
        """Logs what is in the envelope."""
        pieces = codec.encode(envelope)
        self._write(type(letter).__name__, meaning, f"to {to}", sum(map(len, pieces)), _outline(letter, False))
        link.send(pieces)

    def note_consent(self, shown: str, was_asked: bool) -> None:
        self._write("Consent", "nothing is sent", "at the prompt" if was_asked else "with --yes", 0, shown)

    def _write(self, kind: str, meaning: str, about: str, size: int, content: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = {"time": now, "kind": kind, "meaning": meaning, "about": about, "bytes": size, "content": content}
        with self._lock, writing(self._path), self._path.open("ab") as file:
            file.write(as_json(line))

    def totals(self) -> list[tuple[str, int, int]]:
        """For each meaning, the messages and their bytes."""
        counts, sizes = Counter[str](), Counter[str]()
        with self._lock, self._path.open("rb") as file:
            for line in file:
                try:
                    entry = json.loads(line)
                except ValueError:  # cut short by a crash
                    continue
                counts[entry["meaning"]] += 1
                sizes[entry["meaning"]] += entry["bytes"]
        return [(meaning, counts[meaning], size) for meaning, size in sizes.most_common() if size]


def _outline(node: Any, is_readable: bool) -> Any:
    """Text and numbers as they are. Arrays by their shape, unless they are small and the server can read them."""
    if isinstance(node, bytes):
        return f"{len(node)} bytes"
    if isinstance(node, Record | dict):
        items = vars(node).items() if isinstance(node, Record) else node.items()
        return {str(key): _outline(value, is_readable) for key, value in items}
    if isinstance(node, list) and node and all(isinstance(own, bytes) for own in node):
        return f"{len(node)} pieces, {sum(map(len, node))} bytes"
    if isinstance(node, list | tuple):
        return [_outline(value, is_readable) for value in node]
    if isinstance(node, Tensor | np.ndarray):
        if is_readable and np.prod(node.shape) <= _SHOWN_VALUES:
            return node.tolist()
        return f"{str(node.dtype).removeprefix('torch.')}{list(node.shape)}"
    return node.item() if isinstance(node, np.generic) else node
