"""Recording each call's arrival and size in a CSV file, which a scenario can replay.

Sessions and prefixes are written as hashes, so that a replay can tell which calls share one. They
are keyed with a secret that only this process ever has, so nobody can hash a guess and compare.
"""

import logging
import os
import time
from collections import deque
from datetime import UTC, datetime
from functools import partial
from hashlib import blake2b
from threading import Lock, Timer
from typing import BinaryIO
from urllib.parse import quote, unquote

from msgspec import Struct

from seawall_machines.failures.errors import ValidationError
from seawall_machines.ticket import Prefix

from .events import CallEnded

logger = logging.getLogger("seawall")

# `outcome` is last and never empty, so a line without it was cut off.
_START = "time,prompt_tokens,output_tokens,max_tokens,class,tenant,model,"
HEADER = f"{_START}answer_ms,session_key,prefix_keys,outcome"
OLD_HEADER = f"{_START}outcome"  # of files from before sessions and prefixes were recorded
MOST_TOKENS = 5_000_000
_FIRST_LINE = f"{HEADER}\n".encode()
_OLD_FIRST_LINE = f"{OLD_HEADER}\n".encode()
_LETTERS = str.maketrans("0123456789", "ghijklmnop")  # a spreadsheet takes digits for a number
_DELAY = 0.5  # seconds for which rows gather before a write
_MOST_WAITING = 100_000  # rows, while the disk does not answer


class _Row(Struct, frozen=True, gc=False):
    at: float
    sizes: tuple[int, int | None, int | None]  # the prompt, the output and its limit
    names: tuple[str, str, str]  # the class, the tenant and the model
    latency: float
    session: str | None
    prefixes: tuple[Prefix, ...]
    outcome: str


class TraceRecorder:
    """Another thread writes, in whole appended lines, so processes can share a file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)
        self._rows: deque[_Row] = deque()
        self._timer: Timer | None = None
        self._writing = Lock()
        self._is_losing = False
        self._secret = os.urandom(32)
        try:
            with self._open() as file:
                _, is_old = _lead_in(file)
        except OSError as error:
            why = error.strerror or error
            raise ValidationError(f"cannot record a trace in {os.fspath(path)}: {why}") from None
        if is_old:
            logger.warning(
                "the trace %s has no columns for caches and tasks; name a new file to record them",
                self._path,
            )

    def record(self, call: CallEnded, session: str | None, prefixes: tuple[Prefix, ...]) -> None:
        if len(self._rows) >= _MOST_WAITING:
            self._lose("the disk is too slow")
            return
        at, names = time.time() - call.latency, (call.request_class, call.tenant or "", call.model)
        row = _Row(at, _sizes(call), names, call.latency, session, prefixes, call.outcome)
        self._rows.append(row)
        if not self._timer:
            timer = self._timer = Timer(_DELAY, self.flush)
            timer.daemon = False  # so a program that just exits still writes its last rows
            try:
                timer.start()
            except RuntimeError:  # no thread can be had; the next call asks again
                self._timer = None

    def flush(self) -> None:
        with self._writing:
            timer, self._timer = self._timer, None
            if timer:
                timer.cancel()
            if not (rows := [self._rows.popleft() for _ in range(len(self._rows))]):
                return
            try:
                with self._open() as file:  # anew each time, so the file can be rotated
                    data, is_old = _lead_in(file)
                    data += "".join(self._line(row, is_old) for row in rows).encode()
                    if file.write(data) < len(data):
                        raise OSError("the disk is full")
                self._is_losing = False
            except OSError as error:
                self._lose(error.strerror or str(error))

    def _line(self, row: _Row, is_old: bool) -> str:
        # Spreadsheets leave this form of time as text, where they would round any other.
        at = f"{datetime.fromtimestamp(row.at, UTC):%Y-%m-%dT%H:%M:%S.%f}Z"
        cells = [at, *map(_count, row.sizes), *map(escaped, row.names)]
        if not is_old:
            cells += (
                _count(int(row.latency * 1000) if row.outcome == "success" else None),
                "" if row.session is None else self._key(row.session),
                "/".join(f"{self._key(key)}:{share}" for key, share in _percents(row.prefixes)),
            )
        return ",".join((*cells, row.outcome)) + "\n"

    def _key(self, value: str | int) -> str:
        digest = blake2b(ascii(value).encode(), key=self._secret, digest_size=6)
        return digest.hexdigest().translate(_LETTERS)

    def _open(self) -> BinaryIO:
        return open(self._path, "a+b", buffering=0, opener=partial(os.open, mode=0o600))

    def _lose(self, why: str) -> None:
        if not self._is_losing:
            self._is_losing = True
            logger.warning("the trace %s is missing calls: %s", self._path, why)


def _lead_in(file: BinaryIO) -> tuple[bytes, bool]:
    """What must come before new rows: the header, or the end of a line that was cut off.

    It also says whether the file has the old columns, which it keeps for older programs.
    """
    file.seek(0)
    start = file.read(len(_FIRST_LINE))
    for header in _FIRST_LINE, _OLD_FIRST_LINE:
        if start.startswith(header):
            file.seek(-1, os.SEEK_END)
            return b"" if file.read(1) == b"\n" else b"\n", header is _OLD_FIRST_LINE
        if header.startswith(start):
            return header[len(start) :], header is _OLD_FIRST_LINE
    raise OSError("it holds something other than a recorded trace; name a new file")


def _sizes(call: CallEnded) -> tuple[int, int | None, int | None]:
    """Only a whole answer tells how long the output is."""
    prompt, output = call.prompt_tokens, 0 if call.operation == "embed" else None
    for attempt in call.attempts:
        if attempt.outcome == "success" and (usage := attempt.usage).total_tokens:
            prompt = usage.input_tokens or prompt
            if usage.output_tokens or not usage.estimated:
                output = usage.output_tokens
            break
    return prompt, output, call.max_tokens


def _count(count: int | None) -> str:
    return "" if count is None else str(min(count, MOST_TOKENS))


def _percents(prefixes: tuple[Prefix, ...]) -> list[tuple[int, int]]:
    """Of the whole prompt. The exact places of its paragraphs would identify a document."""
    return [(each.key, round(100 * each.tokens / (prefixes[-1].tokens or 1))) for each in prefixes]


def escaped(name: str) -> str:
    """A cell that needs no quotes, and that a spreadsheet takes for no formula or number."""
    text = quote(name, safe="/:@=+()", errors="surrogatepass")
    return f"'{text}" if text and not text[0].isalpha() else text


def unescaped(cell: str) -> str:
    return unquote(cell.removeprefix("'"))
