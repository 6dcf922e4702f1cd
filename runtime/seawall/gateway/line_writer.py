"""Writing lines to a file descriptor, whose reader may be slow or gone, with no wait."""

import os
import select
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Self

MOST_WAITING = 100_000  # lines; any more are dropped, and counted
_AT_A_TIME = 1000
_LAST_WRITE = 2.0  # seconds for which a process that is ending waits for the reader


class LineWriter:
    """`notice` gives the line that tells of that many lost ones."""

    def __init__(self, descriptor: int, notice: Callable[[int], bytes]) -> None:
        self._descriptor, self._notice = descriptor, notice
        self._lines = SimpleQueue[bytes]()
        self._refused = self._failed = self._told = 0  # one for each thread that counts
        self._in_hand, self._is_in_line = 0, False
        self._thread = threading.Thread(target=self._run, name="seawall log", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._lines.put(b"")
        self._thread.join(_LAST_WRITE)
        if self._thread.is_alive():
            self._refused += self._lines.qsize() + self._in_hand

    @property
    def dropped(self) -> int:
        return self._refused + self._failed

    def write(self, line: bytes) -> None:
        if self._lines.qsize() < MOST_WAITING:
            self._lines.put(line)
        else:
            self._refused += 1

    def _run(self) -> None:
        while line := self._lines.get():
            lines = [line, *[self._lines.get() for _ in range(_AT_A_TIME)[: self._lines.qsize()]]]
            self._in_hand = len(lines) - 1  # less the empty one that ends the queue
            self._failed += self._send(lines)
            lost = self.dropped - self._told
            if lost and not self._send([self._notice(lost)]):
                self._told += lost
            if b"" in lines:
                return

    def _send(self, lines: list[bytes]) -> int:
        """Gives how many could not be written."""
        data = b"\n" * self._is_in_line + b"\n".join(filter(None, lines)) + b"\n"
        start, sent = self._is_in_line, 0
        while sent < len(data):
            try:
                sent += os.write(self._descriptor, memoryview(data)[sent:])
            except BlockingIOError:  # whoever started the process has set the pipe so
                select.select([], [self._descriptor], [])
            except OSError:  # the disk is full, or the reader has gone
                break
        if sent:
            self._is_in_line = data[sent - 1 : sent] != b"\n"
        return data.count(b"\n", max(sent, start))
