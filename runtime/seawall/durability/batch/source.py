"""A batch's input file as JSON values, and what is wrong with the lines that are not."""

import gzip
import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from seawall_machines.failures.errors import ValidationError

from ...stores.jobs import MAX_BYTES

STDIN = Path("-")
ONE_OBJECT = 'each line must be one object, such as {"prompt": "Hello"}'
_SCREENFUL = 20


class Faults:
    """Gathers the faults of an input's lines or rows, so that one run names them all."""

    def __init__(self, name: str, unit: str) -> None:
        self.name = name
        self._unit = unit
        self._faults: list[tuple[int, str]] = []

    def fault(self, number: int, problem: object) -> None:
        self._faults.append((number, str(problem)))
        if len(self._faults) > _SCREENFUL:
            self.check()

    def check(self) -> None:
        """Raise the faults, if there are any."""
        faults = sorted(self._faults)
        named = [f"{self.name}, {self._unit} {at}: {what}" for at, what in faults[:_SCREENFUL]]
        if faults:
            raise ValidationError("\n".join(named + ["and more"] * (len(faults) > _SCREENFUL)))


class Source(Faults):
    """A JSONL file."""

    def __init__(self, path: Path) -> None:
        super().__init__("standard input" if path == STDIN else str(path), "line")
        self.path = path

    def values(self) -> Iterator[tuple[int, Any]]:
        """Each line that is JSON, with its number."""
        is_first = True
        for number, raw in enumerate(self._lines(), 1):
            if len(raw) == MAX_BYTES:
                self.fault(number, f"longer than the limit of {MAX_BYTES >> 20} MiB")
                self.check()
            start = raw.removeprefix(b"\xef\xbb\xbf").strip()
            if start.startswith((b"```", b"#", b"//")):
                self.fault(number, "a code fence or a comment, which JSONL cannot hold; remove it")
                continue
            if is_first and start:
                is_first = False
                if kind := _other_kind(start, self.path.suffix.lower()):
                    raise ValidationError(f"{self.name} {kind}; {ONE_OBJECT}")
            try:
                if text := raw.decode("utf-8-sig").strip():
                    yield number, _decode(text)
            except UnicodeDecodeError:
                self.fault(number, "not UTF-8; save it as UTF-8")
            except RecursionError:
                self.fault(number, "nested too deeply")
            except ValueError as error:
                self.fault(number, f"{error}; {ONE_OBJECT}")

    def _lines(self) -> Iterator[bytes]:
        with opened(self.path, self.name) as file:
            yield from iter(partial(file.readline, MAX_BYTES), b"")


@contextmanager
def opened(path: Path, name: str) -> Iterator[Any]:
    """The file's bytes, unpacked. A failure to read them is the caller's mistake."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValidationError(f"{name}: cannot read the file: {cause}") from None


def _decode(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        if "NaN" not in text and "Infinity" not in text:
            raise
    return json.loads(text, parse_constant=lambda _: None)  # Python writes these for empty cells


def _other_kind(start: bytes, suffix: str) -> str:
    """What a file is that opens with this line, if it is plainly not JSONL."""
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "is UTF-16, not UTF-8; save it as UTF-8"
    if start.startswith(b"\x1f\x8b"):
        return "is compressed with gzip; unpack it, or give it a name that ends in .gz"
    if start.startswith((b"PK\x03\x04", b"PAR1")):
        return "is a spreadsheet, a zip archive or Parquet, not JSONL"
    if start.startswith(b"["):
        return "is a JSON array, not JSONL (`jq -c '.[]'` converts it)"
    if b"}\r{" in start:
        return "ends its lines with CR alone; save it with LF or CRLF"
    if start == b"{":
        return "is JSON spread over several lines, not JSONL (`jq -c .` converts it)"
    if b"{" not in start and (suffix in (".csv", ".tsv") or any(c in start for c in b",;\t")):
        return "looks like CSV, not JSONL"
    return ""
