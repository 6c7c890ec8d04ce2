"""Worker processes on this machine."""

import contextlib
import gc
import multiprocessing
import os
import signal
import socket
import struct
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from fedloom import codec
from fedloom.allocator import keeping_freed_memory
from fedloom.errors import FedloomError
from fedloom.runtimes.pool import Failure, unless_failed
from fedloom.runtimes.process import repeatable

_LENGTH = struct.Struct("<Q")
_SOCKET_BUFFER = 4 << 20


Start = Callable[[int], Callable[[Any], Any]]  # run in each worker, with its index; gives what serves its requests


def can_fork(threads: int) -> bool:
    """Neither OpenMP's threads nor autograd's, which exist wherever a GPU does, survive a fork."""
    return sys.platform == "linux" and threads == 1 and not torch.accelerator.is_available()


class Workers:
    shares_disk = True

    def __init__(self, start: Start, count: int, threads: int, scratch: Path, may_fork: bool = True) -> None:
        self.count = count
        self._processes: list[Any] = []
        self._channels: list[socket.socket] = []
        self._parcel_path = scratch / "shared-data"
        # Never written to: it closes when this process ends, however it ends, and takes the workers with it.
        lifeline, self._lifeline = socket.socketpair()
        try:
            with lifeline:
                self._start(start, threads, lifeline, may_fork and can_fork(threads))
        except BaseException:
            self.close()
            raise

    def map(self, requests: Sequence[Any]) -> Iterator[Any]:
        """Gives each worker one request. Results come in the order of the requests."""
        self.hand_out(requests)
        for worker in range(len(requests)):
            channel = self._channels[worker]
            ready = wait([channel, *(process.sentinel for process in self._processes)])
            if channel not in ready:
                raise self._death(next(i for i, p in enumerate(self._processes) if p.sentinel in ready))
            with self._watching(worker):
                result = _receive(channel)
            yield unless_failed(result)

    def hand_out(self, requests: Sequence[Any]) -> None:
        for worker, request in enumerate(requests):
            with self._watching(worker):
                _send(self._channels[worker], request)

    def check(self, all_needed: bool) -> None:
        """For workers whose results are of no interest: raises if one has failed or, when `all_needed`, has died."""
        for channel in wait(self._channels, 0):
            with contextlib.suppress(ConnectionError, EOFError):
                unless_failed(_receive(cast(socket.socket, channel)))
        for worker, process in enumerate(self._processes if all_needed else ()):
            if not process.is_alive():
                raise self._death(worker)

    def close(self) -> None:
        self._lifeline.close()
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.join()
        for channel in self._channels:
            channel.close()
        self._parcel_path.unlink(missing_ok=True)

    def _start(self, start: Start, threads: int, lifeline: socket.socket, forking: bool) -> None:
        payload: Any = start
        if forking:
            context: Any = multiprocessing.get_context("fork")
        else:
            from loky.backend import get_context  # unlike the standard spawn, it does not run the user's script again

            from fedloom.runtimes.spawning import Parcel

            context, payload = get_context("loky"), Parcel.pack(start, self._parcel_path)
        for index in range(self.count):
            ours, theirs = socket.socketpair()
            self._channels.append(ours)
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            inherited = [self._lifeline, *self._channels] if forking else []
            arguments = payload, index, theirs, lifeline, inherited, threads
            process = context.Process(target=_serve, args=arguments, daemon=True)
            with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process.start()
            self._processes.append(process)

    @contextlib.contextmanager
    def _watching(self, worker: int) -> Iterator[None]:
        try:
            yield
        except ConnectionError, EOFError:
            raise self._death(worker) from None

    def _death(self, worker: int) -> FedloomError:
        self._processes[worker].join(5)
        code = self._processes[worker].exitcode or 0
        cause = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        return FedloomError(
            f"A worker process {cause}. If memory ran out, lower runtime.workers. Run the same command to resume."
        )


def _serve(
    payload: Any,
    index: int,
    channel: socket.socket,
    lifeline: socket.socket,
    inherited: list[socket.socket],
    threads: int,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the main process answers it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for end in inherited:
        end.close()
    threading.Thread(target=_exit_with_parent, args=(lifeline,), daemon=True).start()
    gc.freeze()  # collecting would copy the pages shared with the parent
    serve = None
    with repeatable(), keeping_freed_memory(), contextlib.suppress(ConnectionError, EOFError):
        torch.set_num_threads(threads)
        while True:
            try:
                serve = serve or (payload if callable(payload) else payload.unpack())(index)
                _send(channel, serve(_receive(channel)))
            except ConnectionError, EOFError:
                raise
            except Exception as error:
                if serve is None:
                    _read_frame(channel)
                _send(channel, Failure.of(error))


def _exit_with_parent(lifeline: socket.socket) -> None:
    with contextlib.suppress(OSError):
        lifeline.recv(1)
    os._exit(1)


def _send(channel: socket.socket, message: Any) -> None:
    pieces = codec.encode(message)
    channel.sendall(_LENGTH.pack(sum(map(len, pieces))))
    for piece in filter(len, pieces):
        channel.sendall(piece)


def _receive(channel: socket.socket) -> Any:
    return codec.decode(_read_frame(channel))


def _read_frame(channel: socket.socket) -> memoryview:
    return _read(channel, _LENGTH.unpack(_read(channel, _LENGTH.size))[0])


def _read(channel: socket.socket, size: int) -> memoryview:
    rest = buffer = np.empty(size, np.uint8).data
    while rest:
        if not (count := channel.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return buffer
