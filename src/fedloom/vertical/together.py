"""All participants on one machine, each on a thread of its own. They share nothing but encoded letters."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fedloom.vertical.letters import Letter, Objection
from fedloom.vertical.post import Post

_PARTING_SECONDS = 1.0


class _Abandoned(Exception):
    pass


def play(parties: Sequence[str], roles: Mapping[str, Callable[[Post], Any]]) -> dict[str, Any]:
    """Each role's result. The first error stops all."""
    inboxes = {name: queue.SimpleQueue[tuple[str, bytes] | None]() for name in roles}
    endings = queue.SimpleQueue[tuple[str, Any]]()

    def deliver(sender: str, to: str, letter: Letter, data: bytes) -> None:
        if not isinstance(letter, Objection):  # here its error reaches the caller by itself
            inboxes[to].put((sender, data))

    def fetch(name: str) -> tuple[str, bytes]:
        if (item := inboxes[name].get()) is None:
            raise _Abandoned
        return item

    def act(name: str) -> None:
        try:
            endings.put((name, roles[name](Post(name, parties, partial(deliver, name), partial(fetch, name)))))
        except BaseException as error:
            endings.put((name, error))

    threads, results = [threading.Thread(target=act, args=(name,), name=name, daemon=True) for name in roles], {}
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            name, results[name] = endings.get()
            if isinstance(results[name], BaseException):
                raise results[name]
    finally:
        for inbox in inboxes.values():
            inbox.put(None)
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(_PARTING_SECONDS)
    return results
